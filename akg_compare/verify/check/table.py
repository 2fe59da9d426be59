"""The findings as a table in the terminal."""

from collections.abc import Iterator

from akg_compare.verify.check.findings import Finding, Findings
from akg_compare.verify.tensors.report import format_error
from akg_compare.verify.terminal import aligned
from akg_compare.verify.text import printable

_PASSING_ROWS = 10
_CAST_COLUMNS = ("overflow", "underflow")
NUMBER_COLUMNS = ("NaN", "inf", *_CAST_COLUMNS, "min", "max")
_COLUMNS = ("tensor", "status", *NUMBER_COLUMNS, "first bad value", "dtype", "shape")


def titles_of(findings: Findings) -> tuple[str, ...]:
    return tuple(title for title in _COLUMNS if findings.fits or title not in _CAST_COLUMNS)


def cells_of(row: Finding, findings: Findings) -> tuple[str, ...]:
    counts = 4 if findings.fits else 2
    figures = [""] * (counts + 3)
    if census := row.census:
        figures = [f"{count:,}" for count in census[:counts]]
        figures += ("" if end is None else format_error(end) for end in (census.min, census.max))
        index, value = census.first_bad or ((), None)
        figures.append("" if value is None else f"{format_error(value)} at {index}")
    return printable(row.name), row.status, *figures, printable(row.dtype), str(row.shape)


def lines_of(findings: Findings, every_row: bool, width: int) -> Iterator[tuple[str, str]]:
    """Yield each line and its style: the rows that fail, the first that pass, and the verdict."""
    rows = [findings.rows[position] for position in findings.worst_first()]
    if not every_row:
        rows = rows[: sum(not row.ok for row in rows) + _PASSING_ROWS]
    cells = [titles_of(findings), *(cells_of(row, findings) for row in rows)]
    styles = ("" if row.status == "ok" else "yellow" if row.ok else "red" for row in rows)
    yield from zip(aligned(cells, NUMBER_COLUMNS, width), ("bold", *styles), strict=True)
    if hidden := len(findings.rows) - len(rows):
        yield f"({hidden:,} that pass are not listed; --all lists them)", "dim"
    for heading, text in findings.notes().items():
        yield f"{heading}: {text}", "dim" if heading == "read" else "yellow"
    yield findings.summary(), "bold green" if findings.ok else "bold red"
