"""The result of comparing two checkpoints: a row for each name, and the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare.diffing.report import DiffReport

# Each status and its words in the verdict, from worst to best.
STATUSES = {
    "shape": "of another shape",
    "different": "different",
    "only_actual": "only in actual",
    "only_expected": "only in expected",
    "close": "close",
    "same": "same",
}


class TensorType(NamedTuple):
    """What a header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]


class Row(NamedTuple):
    """The result for one name. There is a report if both sides have it, in the same shape."""

    name: str
    actual: TensorType | None
    expected: TensorType | None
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
        return self._both("dtype")

    @property
    def shape_text(self) -> str:
        """The shape, or both if they differ."""
        return self._both("shape")

    def to_dict(self) -> dict[str, Any]:
        """Return the row in a form that strict JSON can hold."""
        fields: dict[str, Any] = {"name": self.name, "status": self.status, "ok": self.ok}
        for side, tensor in (("actual", self.actual), ("expected", self.expected)):
            fields[f"{side}_dtype"] = tensor.dtype if tensor else None
            fields[f"{side}_shape"] = list(tensor.shape) if tensor else None
        return fields | ({} if self.report is None else self.report.to_dict())

    def _both(self, field: str) -> str:
        texts = (str(getattr(side, field)) for side in (self.actual, self.expected) if side)
        return " vs ".join(dict.fromkeys(texts))


class Outcome(NamedTuple):
    """The rows of a comparison, in the order of their names."""

    rows: Sequence[Row]

    @property
    def ok(self) -> bool:
        """Whether every row is."""
        return all(row.ok for row in self.rows)

    def worst_first(self) -> list[Row]:
        """Sort by status; then rows with a NaN or infinity mismatch; then by absolute error."""
        return sorted(self.rows, key=_rank)

    def verdict(self) -> str:
        """Sum up in one line."""
        counts = Counter(row.status for row in self.rows)
        tally = ", ".join(
            f"{counts[status]:,} {words}" for status, words in STATUSES.items() if counts[status]
        )
        total = f"{len(self.rows):,} tensor{'' if len(self.rows) == 1 else 's'}"
        verdict = f"{'OK' if self.ok else 'DIFFERENT'}: {total}: {tally}"
        if counts.keys() == {"only_actual", "only_expected"}:
            return f"{verdict}; no name is in both, so try --strip-prefix"
        return verdict

    def to_dict(self) -> dict[str, Any]:
        """Return the outcome in a form that strict JSON can hold."""
        return {"ok": self.ok, "tensors": [row.to_dict() for row in self.worst_first()]}


def _rank(row: Row) -> tuple[int, bool, int | float]:
    status = list(STATUSES).index(row.status)
    if row.report is None:
        return status, False, 0
    finite = not (row.report.nan_mismatches or row.report.inf_mismatches)
    return status, finite, -row.report.max_abs
