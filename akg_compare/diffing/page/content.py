"""What the page's scripts draw, as plain data. Whatever is shown is text by now."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from akg_compare.diffing import pictures
from akg_compare.diffing.outcome import STATUSES, Outcome, Row, Side
from akg_compare.diffing.report import (
    DiffReport,
    format_error,
    format_pair,
    format_ranges,
    format_share,
)
from akg_compare.diffing.text import printable
from akg_compare.errors import Error, ShapeError

# Every figure and ten mismatches take a kilobyte a row.
_ROWS_IN_FULL = 500
_CHANGED = "the tensors have changed since they were compared"


class Column(NamedTuple):
    """A first click on the title puts the worst first: the "highest", or the "lowest" value."""

    title: str
    worst: str


COLUMNS = [
    Column("tensor", "position"),
    Column("status", "status"),
    Column("SNR dB", "lowest"),
    Column("cosine", "lowest"),
    *(Column(title, "highest") for title in ("mismatches", "share", "max abs", "max rel")),
    *(Column(title, "highest") for title in ("max ULP", "mean abs", "RMSE", "NaN, null", "inf")),
    *(Column(title, "text") for title in ("dtype", "shape", "rtol, atol")),
]
_NO_FIGURES = "\t" * (sum(column.worst in ("lowest", "highest") for column in COLUMNS) - 1)


def of(result: Outcome, worst_first: Sequence[Row]) -> dict[str, Any]:
    """Return the rows in the model's order, their ranking, and the pictures."""
    positions = {row.name: position for position, row in enumerate(result.rows)}
    # Two leaves may have one name, as in `{"a.b": x, "a": {"b": y}}`.
    places = {id(row): position for position, row in enumerate(result.rows)}
    divergence = result.first_divergence
    in_full = {divergence, *result.revisits, *(row.name for row in worst_first[:_ROWS_IN_FULL])}
    drawn = [
        {"position": positions[name]} | _picture(result.rows[positions[name]].report, blocks)
        for name, blocks in result.revisits.items()
    ]
    return {
        "columns": [column._asdict() for column in COLUMNS],
        "statuses": [*STATUSES],
        "rows": [_packed(row, row.name in in_full) for row in result.rows],
        "worstFirst": [places[id(row)] for row in worst_first],
        "divergence": None if divergence is None else positions[divergence],
        "pictures": drawn,
        "levels": pictures.LEVELS,
    }


def _packed(row: Row, is_in_full: bool) -> str:
    """Return lines of fields between tabs: the cells, the problems, and then each detail.

    One string is far quicker to make and to parse than lists. `printable` leaves neither mark.
    """
    report, figures, tolerance, details = row.report, _NO_FIGURES, "", ""
    if report is not None:
        figures, tolerance = _figures(report), _tolerance(report.rtol, report.atol)
        details = _in_full(report) if is_in_full else _in_brief(report)
    layout, problems = _layout(row.actual, row.expected), "\t".join(map(printable, row.problems))
    cells = f"{printable(row.name)}\t{row.status}\t{figures}\t{layout}\t{tolerance}"
    return f"{row.ok:d}\t{cells}\n{problems}{details}"


def _figures(report: DiffReport) -> str:
    return (
        f"{report.snr_db:.2f}\t{report.cosine:.8g}\t"
        f"{report.mismatches:,}\t{_share(report.mismatches, report.size)}\t"
        f"{format_error(report.max_abs)}\t{report.max_rel:.6g}\t{report.max_ulp:,}\t"
        f"{report.mean_abs:.4g}\t{report.rmse:.4g}\t"
        f"{report.nan_mismatches + report.null_mismatches}\t{report.inf_mismatches}"
    )


# A model has many tensors of few kinds.
_share, _ranges = functools.lru_cache(format_share), functools.lru_cache(format_ranges)


@functools.lru_cache
def _layout(actual: Side | None, expected: Side | None) -> str:
    row = Row("", "", False, actual, expected)
    return f"{printable(row.dtype_text)}\t{row.shape_text}"


@functools.lru_cache
def _tolerance(rtol: float, atol: float) -> str:
    return f"{rtol:g}, {atol:g}"


def _in_brief(report: DiffReport) -> str:
    if not report.worst_values:
        return ""
    worst = f"\nworst\t{format_pair(report, report.worst_index, report.worst_values)}"
    ranges = report.mismatch_ranges
    return f"{worst}\nrange\t{_ranges(ranges, report.shape)}" if ranges else worst


def _in_full(report: DiffReport) -> str:
    details = report.details()
    if details.pop("first", None):
        # There is room here for their values, below the rest.
        listed = (format_pair(report, n[0], n[1:]) for n in report.first_mismatches)
        details["first"] = "\t".join(listed)
    return "".join(f"\n{label}\t{text}" for label, text in details.items())


def _picture(
    report: DiffReport | None, blocks: Callable[[], Iterable[pictures.Block]]
) -> dict[str, Any]:
    if report is None:
        return {"absent": "another row has the same name"}
    try:
        picture = pictures.picture_of(report, blocks())
    except ShapeError:
        return {"absent": _CHANGED}
    except (Error, OSError) as error:
        return {"absent": printable(str(error))}
    if not picture.agrees_with(report):
        return {"absent": _CHANGED}
    maps = [
        {
            "down": each.down._asdict(),
            "across": each.across._asdict(),
            "grades": each.grades.tolist(),
            "failures": each.failures.tolist(),
        }
        for each in picture.maps
    ]
    by_exponent = enumerate(picture.sizes.T.tolist())
    return {
        "shape": report.shape,
        "worst": report.worst_index if report.mismatches else report.max_abs_index,
        "maps": maps,
        "bounds": [f"{bound:.2g}" for bound in pictures.level_bounds(report)],
        "sizes": [(exponent - 1023, *counts) for exponent, counts in by_exponent if any(counts)],
        "equal": report.size - report.unequal,
        "noNumber": picture.no_number,
    }
