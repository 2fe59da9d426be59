"""The outcome of a comparison as a table in the terminal."""

import itertools
import shutil
import sys

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from akg_compare.diffing.outcome import Outcome, Row
from akg_compare.diffing.report import format_error, format_share
from akg_compare.diffing.text import printable

_CLOSE_ROWS = 10
_FEWEST_COLUMNS = 4
_GAP = 2
_NUMBER_COLUMNS = ("mismatches", "max abs", "max rel", "max ULP")
_COLUMNS = ("tensor", "status", *_NUMBER_COLUMNS, "max abs at", "dtype", "shape")
_STYLES = {"shape": "red", "different": "red", "close": "green", "same": "green"}


def print_table(outcome: Outcome, *, every_row: bool, files_read: bool) -> None:
    """Print the rows that fail, the worst of those that are close, and the verdict."""
    rows = outcome.worst_first()
    if not every_row and len(rows) > _CLOSE_ROWS:
        close = [row for row in rows if row.status == "close"]
        rows = [row for row in rows if not row.ok] + close[:_CLOSE_ROWS]
    # As wide as its content: a name or a number that is cut or folded cannot be searched for.
    # On a dumb terminal, rich heeds a width only together with a height.
    console = Console(width=sys.maxsize, height=1, highlight=False, markup=False, emoji=False)
    with console.capture() as capture:
        if rows:
            console.print(_table(rows))
        if hidden := len(outcome.rows) - len(rows):
            console.print(f"({hidden:,} that pass are not listed; --all lists them)", style="dim")
        read, *unread = (f"{heading}: {names}" for heading, names in outcome.file_lists().items())
        if files_read:
            console.print(read, style="dim")
        verdict = "; ".join([outcome.summary(), *unread])
        console.print(verdict, style="bold green" if outcome.ok else "bold red")
    for line in capture.get().splitlines():
        print(line.rstrip())


def _table(rows: list[Row]) -> Table:
    cells = [_cells(row) for row in rows]
    columns = _COLUMNS[: _columns_that_fit(cells)]
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right" if column in _NUMBER_COLUMNS else "left")
    for row, texts in zip(rows, cells, strict=True):
        name, status, *rest = map(Text, texts[: len(columns)])
        status.stylize(_STYLES.get(row.status, "yellow"))
        table.add_row(name, status, *rest)
    return table


def _columns_that_fit(cells: list[tuple[str, ...]]) -> int:
    """Leave out the last columns where a terminal would wrap them."""
    if not sys.stdout.isatty():
        return len(_COLUMNS)
    widths = (max(map(cell_len, column)) + _GAP for column in zip(_COLUMNS, *cells, strict=True))
    room = shutil.get_terminal_size().columns + _GAP
    return max(_FEWEST_COLUMNS, sum(end <= room for end in itertools.accumulate(widths)))


def _cells(row: Row) -> tuple[str, ...]:
    report = row.report
    if report is None:
        figures = [row.shape_text if row.status == "shape" else "", "", "", "", ""]
    else:
        notes = [format_share(report.mismatches, report.size)] if report.mismatches else []
        notes += [f"{report.nan_mismatches:,} NaN"] if report.nan_mismatches else []
        notes += [f"{report.inf_mismatches:,} inf"] if report.inf_mismatches else []
        mismatches = f"{report.mismatches:,} ({', '.join(notes)})" if notes else "0"
        errors = map(format_error, (report.max_abs, report.max_rel, report.max_ulp))
        figures = [mismatches, *errors, str(report.max_abs_index) if report.max_abs else ""]
    shape = "" if row.status == "shape" else row.shape_text
    return printable(row.name), row.status, *figures, row.dtype_text, shape
