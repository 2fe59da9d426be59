"""What the page's scripts draw, as plain data. Whatever is shown is text by now."""

import functools
from collections.abc import Callable, Iterable, Sequence

from akg_compare.errors import Error, ShapeError
from akg_compare.verify.models.criteria import GATES
from akg_compare.verify.models.outcome import STATUSES, Comparison, Row, Side
from akg_compare.verify.tensors import pictures
from akg_compare.verify.tensors.report import (
    DiffReport,
    format_error,
    format_pair,
    format_ranges,
    format_share,
    non_finite_mismatches,
    shape_details,
)
from akg_compare.verify.text import JsonObject, printable

# Every figure and ten mismatches take a kilobyte a row.
_ROWS_IN_FULL = 500
_CHANGED = "the tensors have changed since they were compared"
# A first click on a title puts the worst first: the "highest", or the "lowest" value.
_COLUMNS = {
    "tensor": "position",
    "status": "status",
    **dict.fromkeys(("SNR dB", "cosine"), "lowest"),
    **dict.fromkeys(("mismatches", "share", "max abs", "max rel", "max ULP"), "highest"),
    **dict.fromkeys(("mean abs", "RMSE", "NaN, null", "inf"), "highest"),
    **dict.fromkeys(("dtype", "shape", "required"), "text"),
}
# Where the table has no room, its columns give way in this order. A gate's figure goes last.
_SPARE = ("mean abs", "max ULP", "max rel", "RMSE", "required", "mismatches", "cosine", "dtype")
_SPARE_LAST = ("shape", "share", "inf", "NaN, null", "max abs", "SNR dB")
_GATED = dict(zip(GATES, ("SNR dB", "cosine", "max ULP", "share"), strict=True))
_NO_FIGURES = "\t" * (sum(worst in ("lowest", "highest") for worst in _COLUMNS.values()) - 1)


def of(result: Comparison, worst_first: Sequence[Row]) -> JsonObject:
    """Return the rows in the model's order, their ranking, and the pictures."""
    positions = {row.name: position for position, row in enumerate(result.rows)}
    # Two leaves may have one name, as in `{"a.b": x, "a": {"b": y}}`.
    places = {id(row): position for position, row in enumerate(result.rows)}
    divergence = result.first_divergence
    in_full = {divergence, *result.revisits, *(row.name for row in worst_first[:_ROWS_IN_FULL])}
    drawn = [
        {"position": positions[name]} | _picture(result.rows[positions[name]], blocks)
        for name, blocks in result.revisits.items()
    ]
    charts = _charts(result.rows)
    gated = [_GATED[chart["gate"]] for chart in charts]
    return {
        "columns": [{"title": title, "worst": worst} for title, worst in _COLUMNS.items()],
        "spare": sorted((*_SPARE, *_SPARE_LAST), key=gated.__contains__),
        "charts": charts,
        "statuses": [*STATUSES],
        "rows": [_packed(row, row.name in in_full) for row in result.rows],
        "worstFirst": [places[id(row)] for row in worst_first],
        "divergence": None if divergence is None else positions[divergence],
        "pictures": drawn,
        "levels": pictures.LEVELS,
    }


def _charts(rows: Sequence[Row]) -> list[JsonObject]:
    """Return a chart for each kind of gate, with each row's bound. SNR serves where none is."""
    measured = (row for row in rows if row.report is not None)
    used = {name for row in measured for name in row.gates or ["min_snr"]} or {"min_snr"}
    charts: list[JsonObject] = []
    for name, gate in GATES.items():
        if name not in used:
            continue
        charts.append({"gate": name, "label": gate.label})
        if any(name in row.gates for row in rows):
            charts[-1]["bounds"] = [str(row.gates.get(name, "")) for row in rows]
        if name != "min_snr":
            # The table's cells have too few digits.
            is_share = name == "max_mismatch_share"
            reports = (n.report if n.counts_mismatches or not is_share else None for n in rows)
            figures = (None if report is None else gate.figure(report) for report in reports)
            charts[-1]["values"] = ["" if each is None else f"{each:.12g}" for each in figures]
    return charts


def _packed(row: Row, is_in_full: bool) -> str:
    """Return lines of fields between tabs: the cells, the problems, and then each detail.

    One string is far quicker to make and to parse than lists. `printable` leaves neither mark.
    """
    report, figures, required, details = row.report, _NO_FIGURES, "", ""
    if report is not None:
        counts = row.counts_mismatches
        figures, required = _figures(report, counts), _required(row, report)
        details = (_in_full if is_in_full else _in_brief)(report, counts)
    layout, problems = _layout(row.actual, row.expected), "\t".join(map(printable, row.problems))
    cells = f"{printable(row.name)}\t{row.status}\t{figures}\t{layout}\t{required}"
    return f"{row.ok:d}\t{cells}\n{problems}{details}"


def _figures(report: DiffReport, counts: bool) -> str:
    outside = f"{report.mismatches:,}\t{_share(report.mismatches, report.size)}" if counts else "\t"
    return (
        f"{report.snr_db:.2f}\t{report.cosine:.8g}\t{outside}\t"
        f"{format_error(report.max_abs)}\t{report.max_rel:.6g}\t{report.max_ulp:,}\t"
        f"{report.mean_abs:.4g}\t{report.rmse:.4g}\t"
        f"{report.nan_mismatches + report.null_mismatches or ''}\t{report.inf_mismatches or ''}"
    )


# A model has many tensors of few kinds.
_share, _ranges = functools.lru_cache(format_share), functools.lru_cache(format_ranges)


@functools.lru_cache
def _layout(actual: Side | None, expected: Side | None) -> str:
    row = Row("", "", False, actual, expected)
    return f"{printable(row.dtype_text)}\t{row.shape_text}"


def _required(row: Row, report: DiffReport) -> str:
    within = _tolerance(report.rtol, report.atol)
    if not row.gates:
        return within
    parts = [
        _bound(name, bound) + f" outside {within}" * (name == "max_mismatch_share")
        for name, bound in row.gates.items()
    ]
    return ", ".join([within] * row.holds_tolerance + parts)


@functools.lru_cache
def _bound(name: str, bound: float) -> str:
    sign = "\u2265" if name.startswith("min_") else "\u2264"
    return f"{GATES[name].label} {sign} {GATES[name].words(bound)}"


@functools.lru_cache
def _tolerance(rtol: float, atol: float) -> str:
    return f"rtol={rtol:g}, atol={atol:g}"


def _in_brief(report: DiffReport, counts: bool) -> str:
    index, values, ranges = report.worst_index, report.worst_values, report.mismatch_ranges
    if not (counts or non_finite_mismatches(report)):
        index, values = report.max_abs_index, report.max_abs_values if report.max_abs else None
    if not values:
        return ""
    worst = f"\nworst\t{format_pair(report, index, values)}"
    worst += f"\nrange\t{_ranges(ranges, report.shape)}" if ranges and counts else ""
    return worst + "".join(f"\n{n}\t{text}" for n, text in shape_details(report, counts).items())


def _in_full(report: DiffReport, counts: bool) -> str:
    details = report.details(counts)
    if details.pop("first", None):
        # There is room here for their values, below the rest.
        listed = (format_pair(report, n[0], n[1:]) for n in report.first_mismatches)
        details["first"] = "\t".join(listed)
    return "".join(f"\n{label}\t{text}" for label, text in details.items())


def _told_apart(bounds: Sequence[float]) -> list[str]:
    """Write them with the fewest digits that keep them distinct."""
    choices = ([f"{bound:.{digits}g}" for bound in bounds] for digits in range(2, 18))
    return next(texts for texts in choices if len(set(texts)) == len(set(bounds)))


def _picture(row: Row, blocks: Callable[[], Iterable[pictures.Block]]) -> JsonObject:
    if (report := row.report) is None:
        return {"absent": "another row has the same name"}
    missed = [n for n in row.gates if any(why.startswith(GATES[n].label) for why in row.problems)]
    # Red is for what failed the row: the pairs outside the tolerance, or else the error as a whole.
    has_outliers = report.mismatches > non_finite_mismatches(report)
    marks_tolerance = row.holds_tolerance and (has_outliers or not missed)
    marks_tolerance |= "max_mismatch_share" in missed
    try:
        picture = pictures.sharp_picture_of(report, blocks, marks_tolerance)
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
    has_failed_pair = non_finite_mismatches(report) or (marks_tolerance and report.mismatches)
    return {
        "shape": report.shape,
        "worst": report.worst_index if has_failed_pair else report.max_abs_index,
        "marksTolerance": marks_tolerance,
        "missesGate": bool(missed),
        "maps": maps,
        "bounds": _told_apart(picture.palette.bounds(report)),
        "sizes": [(exponent - 1023, *counts) for exponent, counts in by_exponent if any(counts)],
        "equal": report.size - report.unequal,
        "noNumber": picture.no_number,
    }
