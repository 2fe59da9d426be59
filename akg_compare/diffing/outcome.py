"""The result of comparing two checkpoints: a row for each name, and the verdict."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from akg_compare.diffing.report import DiffReport
from akg_compare.diffing.text import printable
from akg_compare.formats.checkpoint import Files
from akg_compare.formats.tensors import Layout

# Each status and its words in the verdict, from worst to best.
STATUSES = {
    "shape": "of another shape",
    "different": "different",
    "only_actual": "only in actual",
    "only_expected": "only in expected",
    "close": "close",
    "same": "same",
}
_FILE_HEADINGS = {
    "read": "read",
    "missed": "not read (compare separately, or --exclude)",
    "skipped": "skipped",
}


class Row(NamedTuple):
    """The result for one name. There is a report if both sides have it, in the same shape."""

    name: str
    actual: Layout | None
    expected: Layout | None
    report: DiffReport | None

    @property
    def status(self) -> str:
        """One of `STATUSES`."""
        if self.actual is None or self.expected is None:
            return "only_expected" if self.actual is None else "only_actual"
        if self.report is None:
            return "shape"
        return "different" if not self.report.ok else "close" if self.report.unequal else "same"

    @property
    def ok(self) -> bool:
        """Whether the two tensors were compared and are within the tolerance."""
        return self.report is not None and self.report.ok

    @property
    def dtype_text(self) -> str:
        """The dtype, or both if they differ."""
        return _both(side.dtype.name for side in (self.actual, self.expected) if side)

    @property
    def shape_text(self) -> str:
        """The shape, or both if they differ."""
        return _both(str(side.shape) for side in (self.actual, self.expected) if side)

    def to_dict(self) -> dict[str, Any]:
        """Return the row in a form that strict JSON can hold."""
        fields: dict[str, Any] = {"name": self.name, "status": self.status, "ok": self.ok}
        for side, tensor in (("actual", self.actual), ("expected", self.expected)):
            fields[f"{side}_dtype"] = tensor.dtype.name if tensor else None
            fields[f"{side}_shape"] = list(tensor.shape) if tensor else None
        return fields | ({} if self.report is None else self.report.to_dict())


class Outcome(NamedTuple):
    """The rows of a comparison, in the order of their names, and the files of the two sides."""

    rows: Sequence[Row]
    files: tuple[Files, Files]

    @property
    def ok(self) -> bool:
        """Whether every row is, and no weights were missed."""
        return all(row.ok for row in self.rows) and not any(side.missed for side in self.files)

    def worst_first(self) -> list[Row]:
        """Sort by status; then rows with a NaN or infinity mismatch; then by absolute error."""
        return sorted(self.rows, key=_rank)

    def summary(self) -> str:
        """Sum up the rows in one line."""
        counts = Counter(row.status for row in self.rows)
        tally = [f"{counts[each]:,} {words}" for each, words in STATUSES.items() if counts[each]]
        failure = "INCOMPLETE" if all(row.ok for row in self.rows) else "DIFFERENT"
        total = f"{len(self.rows):,} tensor{'' if len(self.rows) == 1 else 's'}"
        summary = f"{'OK' if self.ok else failure}: {total}: {', '.join(tally)}"
        if counts.keys() == {"only_actual", "only_expected"}:
            return f"{summary}; no name is in both, so try --strip-prefix"
        return summary

    def file_lists(self) -> dict[str, str]:
        """Name the files under each heading that has any, with the side if it is only one."""
        lists = {}
        for field, heading in _FILE_HEADINGS.items():
            actual, expected = (getattr(side, field) for side in self.files)
            names = sorted(actual & expected)
            names += [f"{name} (actual)" for name in sorted(actual - expected)]
            names += [f"{name} (expected)" for name in sorted(expected - actual)]
            if names:
                lists[heading] = printable(", ".join(names))
        return lists

    def to_dict(self) -> dict[str, Any]:
        """Return the outcome in a form that strict JSON can hold."""
        read, missed, skipped = (
            sorted({str(side.folder / n) for side in self.files for n in getattr(side, field)})
            for field in _FILE_HEADINGS
        )
        rows = [row.to_dict() for row in self.worst_first()]
        files = {"read": read, "unread": missed + skipped, "skipped": skipped}
        return {"ok": self.ok, "tensors": rows} | files


def _both(texts: Iterable[str]) -> str:
    return " vs ".join(dict.fromkeys(texts))


def _rank(row: Row) -> tuple[int, bool, int | float]:
    status = list(STATUSES).index(row.status)
    if row.report is None:
        return status, False, 0
    finite = not (row.report.nan_mismatches or row.report.inf_mismatches)
    return status, finite, -row.report.max_abs
