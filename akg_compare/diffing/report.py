"""The figures that describe how two tensors differ, and how those of blocks add up."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from akg_compare.errors import DTypeError, ShapeError

Index = tuple[int, ...]
Scalar = bool | int | float | complex


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class DiffReport:
    """How `actual` differs from `expected`.

    The maxima are over finite pairs, and each index is the first in C order. With no finite pair
    the maxima are 0, and their indices and values are None.

    >>> import akg_compare as ac
    >>> report = ac.diff([0.0, 6.0, 1.0], [0.0, 4.0, 1.0])
    >>> report.ok, report.mismatches, report.max_abs, report.max_abs_index, report.max_rel
    (False, 1, 2.0, (1,), 0.5)
    """

    shape: Index
    actual_dtype: str
    expected_dtype: str
    rtol: float
    atol: float
    equal_nan: bool
    mismatches: int
    """Pairs that fail, those with a NaN or an infinity included."""
    nan_mismatches: int
    """Pairs that fail and hold a NaN."""
    inf_mismatches: int
    """Pairs that fail and hold an infinity, but no NaN."""
    null_mismatches: int = 0
    """Pairs of a null and a value."""
    unequal: int
    """Pairs that are not equal in value, within the tolerance or not."""
    max_abs: int | float
    """The largest `abs(actual - expected)`; an exact int for two integer tensors."""
    max_abs_index: Index | None
    max_abs_values: tuple[Scalar, Scalar] | None
    """`(actual, expected)` at `max_abs_index`."""
    max_rel: float
    """The largest `abs(actual - expected) / abs(expected)`; inf where only `expected` is 0."""
    max_rel_index: Index | None
    max_rel_values: tuple[Scalar, Scalar] | None
    """`(actual, expected)` at `max_rel_index`."""
    max_ulp: int
    """The largest distance in steps of the narrower dtype; for integers, the difference."""

    @property
    def ok(self) -> bool:
        """Whether every pair is within the tolerance."""
        return self.mismatches == 0

    @property
    def size(self) -> int:
        """The number of pairs."""
        return math.prod(self.shape)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, `ok` and `size` in a form that strict JSON can hold.

        Numbers that are not finite become "inf", "-inf" or "nan", which `float` reads back, and
        a complex number becomes `{"real": ..., "imag": ...}`.

        >>> import akg_compare as ac
        >>> ac.diff([1.0], [0.0]).to_dict()["max_rel"]
        'inf'
        """
        fields = {"ok": self.ok, "size": self.size, **vars(self)}
        if not self.null_mismatches:
            fields.pop("null_mismatches", None)
        return {name: _for_json(value) for name, value in fields.items()}

    def __bool__(self) -> bool:
        # `assert diff(a, b)` would always pass, and `if diff(a, b)` reads as the opposite.
        raise DTypeError("a DiffReport is neither true nor false; test `report.ok`")

    def __repr__(self) -> str:
        counts = f"mismatches={self.mismatches} size={self.size}"
        errors = f"max_abs={format_error(self.max_abs)} max_rel={format_error(self.max_rel)}"
        return f"<DiffReport ok={self.ok} {counts} {errors} max_ulp={self.max_ulp}>"

    def __str__(self) -> str:
        lines = [f"  {label + ':':<12}{text}" for label, text in self._details().items()]
        return "\n".join([self._verdict(), *lines])

    def _repr_html_(self) -> str:
        from html import escape

        left = 'style="text-align:left"'
        head = f'<tr><th colspan="2" {left}>{escape(self._verdict())}</th></tr>'
        row = f"<tr><th {left}>{{}}</th><td {left}>{{}}</td></tr>"
        body = "".join(row.format(*map(escape, detail)) for detail in self._details().items())
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"

    def _verdict(self) -> str:
        if not self.ok:
            share = format_share(self.mismatches, self.size)
            return f"Different: {self.mismatches:,} of {self.size:,} elements mismatch ({share})"
        if self.unequal:
            return f"Close: {self.unequal:,} of {self.size:,} elements differ, all within tolerance"
        return f"Same: {self.size:,} of {self.size:,} elements are equal"

    def _details(self) -> dict[str, str]:
        compared = f"{self.actual_dtype} with {self.expected_dtype}, shape {self.shape}"
        details = {"compared": compared, "tolerance": f"rtol={self.rtol:g}, atol={self.atol:g}"}
        if self.equal_nan:
            details["tolerance"] += ", equal_nan=True"
        counts = self.nan_mismatches, self.inf_mismatches, self.null_mismatches
        for label, count in zip(("NaN", "infinity", "null"), counts, strict=True):
            if count:
                details[label] = f"in {count:,} of the mismatches"
        if self.max_abs:
            details["max abs"] = _located(self.max_abs, self.max_abs_index, self.max_abs_values)
            details["max rel"] = _located(self.max_rel, self.max_rel_index, self.max_rel_values)
            details["max ULP"] = f"{self.max_ulp:,}"
        return details


def merge_reports(shape: Index, parts: Iterable[tuple[Index, DiffReport]]) -> DiffReport:
    """Return the report of a whole tensor from those of its blocks, which may come in any order.

    Each part is the index of a block's first element in the whole, and the block's report.

    >>> import akg_compare as ac
    >>> parts = [((0,), ac.diff([1, 2], [1, 2])), ((2,), ac.diff([3, 9], [3, 4]))]
    >>> merge_reports((4,), parts).max_abs_index
    (3,)
    """
    blocks = []
    for offset, block in parts:
        at_abs, at_rel = (_shifted(at, offset) for at in (block.max_abs_index, block.max_rel_index))
        blocks.append(dataclasses.replace(block, max_abs_index=at_abs, max_rel_index=at_rel))
    covered = sum(block.size for block in blocks)
    if not blocks or covered != math.prod(shape):
        cause = f"blocks of {covered} elements in all do not make up the shape {tuple(shape)}"
        raise ShapeError(f"{cause}; pass every block once, and one empty block for an empty tensor")
    by_abs = min(blocks, key=lambda block: _rank(block.max_abs, block.max_abs_index))
    by_rel = min(blocks, key=lambda block: _rank(block.max_rel, block.max_rel_index))
    fields = {key: getattr(by_rel, key) for key in ("max_rel", "max_rel_index", "max_rel_values")}
    for count in ("mismatches", "nan_mismatches", "inf_mismatches", "null_mismatches", "unequal"):
        fields[count] = sum(getattr(block, count) for block in blocks)
    max_ulp = max(block.max_ulp for block in blocks)
    return dataclasses.replace(by_abs, shape=tuple(shape), max_ulp=max_ulp, **fields)


def format_error(error: int | float) -> str:
    """Write an integer in full and a float to six digits."""
    return f"{error:,}" if isinstance(error, int) else f"{error:.6g}"


def format_share(part: int, whole: int) -> str:
    """Write a percentage that is 0% only for none and 100% only for all."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.01%" if percent < 0.01 else ">99.9%" if percent > 99.9 else f"{percent:.3g}%"


def _rank(error: int | float, index: Index | None) -> tuple[bool, int | float, Index]:
    """Sort the larger error first, then the earlier index, and a block with no finite pair last."""
    return index is None, -error, index or ()


def _shifted(index: Index | None, offset: Index) -> Index | None:
    if index is None:
        return None
    return tuple(int(start + step) for start, step in zip(offset, index, strict=True))


def _located(error: int | float, index: Index | None, values: tuple[Scalar, Scalar] | None) -> str:
    if values is None:
        return format_error(error)
    return f"{format_error(error)} at {index}: actual {values[0]}, expected {values[1]}"


def _for_json(value: object) -> object:
    if isinstance(value, tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, complex):
        return {"real": _for_json(value.real), "imag": _for_json(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
