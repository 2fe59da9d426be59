"""The result of a comparison as a table in the terminal."""

import itertools
import math
import sys
from collections.abc import Iterator

from akg_compare.verify.models.outcome import Comparison, Row
from akg_compare.verify.tensors.report import (
    format_error,
    format_share,
    non_finite_mismatches,
    shape_details,
)
from akg_compare.verify.terminal import aligned
from akg_compare.verify.text import printable, some

_NUMBER_COLUMNS = ("error ratio", "mismatches", "SNR dB", "max abs", "max rel", "max ULP")
_CLOSE_ROWS, _EXPLAINED_ROWS, _KINDS = 10, 3, 12
_COLUMNS = ("tensor", "status", *_NUMBER_COLUMNS, "max abs at", "dtype", "shape")
_ABOVE_THE_VERDICT = (
    *("read", "tied", "skipped entries", "masked", "compared whole", "settings"),
    *("first divergence", "warning", "hint"),
)
_STYLES = dict.fromkeys(("shape", "dtype", "different"), "red") | {"close": "green", "same": ""}


def lines_of(
    result: Comparison,
    order: str = "worst",
    every_row: bool = False,
    files_read: bool = False,
    width: int = sys.maxsize,
) -> Iterator[tuple[str, str]]:
    """Yield each line and its style. None is cut or folded, so that all can be searched for."""
    yield from ((printable(f"matched {each}"), "dim") for each in result._lists()["matched"])
    rows = result.sorted(order)
    if not every_row and len(rows) > _CLOSE_ROWS:
        close = {id(row) for row in [n for n in rows if n.status == "close"][:_CLOSE_ROWS]}
        rows = [row for row in rows if not row.ok or id(row) in close]
    if rows:
        cells = [_COLUMNS, *map(_cells, rows)]
        if all(row.error_ratio is None for row in result.rows):
            cells = [each[:2] + each[3:] for each in cells]
        styles = ["bold", *(_STYLES.get(row.status, "yellow") for row in rows)]
        yield from zip(aligned(cells, _NUMBER_COLUMNS, width), styles, strict=True)
    if hidden := len(result.rows) - len(rows):
        fix = "--all lists them" if result.is_command else "see .rows"
        yield f"({hidden:,} that pass are not listed; {fix})", "dim"
    failing = (row for row in rows if row.status == "different")
    for row in itertools.islice(failing, _EXPLAINED_ROWS):
        yield printable(f"{row.name}{': ' * bool(row.name)}{_explained(row)}"), ""
    whole, by_kind, has_layers = result._pooled
    if has_layers and whole != math.inf:
        kinds = some((f"{n} {snr:.1f}" for n, snr in by_kind.items() if snr < math.inf), _KINDS)
        yield printable(f"SNR: {whole:.1f} dB in all; {kinds}"), ""
    notes = result.notes()
    if result.ok or len(result.rows) == 1:
        notes.pop("first divergence", None)
    for heading in _ABOVE_THE_VERDICT:
        if (text := notes.pop(heading, "")) and (files_read or heading != "read"):
            yield f"{heading}: {text}", "dim" if heading == "read" else "yellow"
    notes["required"] = notes.pop("required")
    verdict = [result.summary(), *(f"{heading}: {text}" for heading, text in notes.items())]
    yield "; ".join(verdict), "bold green" if result.ok else "bold red"


def _explained(row: Row) -> str:
    details = {} if row.report is None else row.report.details()
    where = [f"worst {details['worst']}"] if "worst" in details else []
    where += [details["range"]] if "range" in details and row.counts_mismatches else []
    if row.report is not None:
        where += shape_details(row.report, row.counts_mismatches).values()
    return "; ".join([*row.problems, *where])


def _cells(row: Row) -> tuple[str, ...]:
    report = row.report
    if report is None:
        figures = [row.shape_text if row.status == "shape" else "", "", "", "", "", ""]
    else:
        # Under gates alone, only a NaN, an infinity or a null is a mismatch.
        count = report.mismatches if row.counts_mismatches else non_finite_mismatches(report)
        notes = [format_share(count, report.size)] if count else []
        notes += [f"{report.nan_mismatches:,} NaN"] if report.nan_mismatches else []
        notes += [f"{report.inf_mismatches:,} inf"] if report.inf_mismatches else []
        mismatches = f"{count:,} ({', '.join(notes)})" if notes else "0" * row.counts_mismatches
        errors = map(format_error, (report.max_abs, report.max_rel, report.max_ulp))
        # With a NaN beside pairs that are equal, "inf" would read as perfect.
        snr = "" if report.unequal and not report.max_abs else f"{report.snr_db:.1f}"
        place = str(report.max_abs_index) if report.max_abs else ""
        figures = [mismatches, snr, *errors, place]
    shape = "" if row.status == "shape" else row.shape_text
    ratio = "" if row.error_ratio is None else f"{row.error_ratio:.2f}"
    return printable(row.name), row.status, ratio, *figures, printable(row.dtype_text), shape
