"""Two tensors made ready for the kernels of `diff`, with the tolerance that applies to them."""

from __future__ import annotations

import datetime
import functools
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import (
    Array,
    Column,
    Place,
    as_operand,
    block_of,
    dtype_name,
    in_ticks,
    place_of,
    plain_array,
    read,
    read_all,
)
from akg_compare.errors import DTypeError, Error, OptionError, ShapeError
from akg_compare.verify.formats import fnuz
from akg_compare.verify.formats.blocks import Block
from akg_compare.verify.tensors import kernels
from akg_compare.verify.tensors.extras import cut, fits
from akg_compare.verify.tensors.report import Index, Values

# rtol and atol, as `torch.testing.assert_close` has them. Any other dtype must match exactly.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_WIDE_PEAKS = ("float64", *dtypes.COMPLEX)
# rtol, atol and equal_nan, as the caller gave them.
Tolerance = tuple[float | None, float | None, bool]
Stored = Sequence[str | None]


class Operands(NamedTuple):
    """Each side is a NumPy array, a `Column`, or a tensor on a GPU or in Dask."""

    actual: Array
    expected: Array
    rtol: float
    atol: float
    equal_nan: bool
    dtypes: tuple[str, str]
    has_default_atol: bool
    baseline: Array = None
    where: Array = None

    @classmethod
    def of(cls, actual: Array, expected: Array, given: Tolerance, stored: Stored = ()) -> Operands:
        """Take two results of `tensor` that have one shape, and any dtypes that it decoded."""
        rtol: object = given[0]
        atol: object = given[1]
        types = dtype_name(actual, "actual"), dtype_name(expected, "expected")
        if stored:
            types = stored[0] or types[0], stored[1] or types[1]
        if atol is not None and type(atol) is not float:
            # A frame's one `atol` may be meant for its times, and then leaves the rest the default.
            atol = in_ticks(atol, "atol", actual, expected)
        if "datetime64" in types[0] or "datetime64" in types[1]:
            # A date has no magnitude.
            rtol = 0.0
        usual_rtol, usual_atol = default_tolerances(*types)
        rtol = usual_rtol if rtol is None else tolerance("rtol", rtol)
        own = usual_atol if atol is None else tolerance("atol", atol)
        return cls(actual, expected, rtol, own, bool(given[2]), types, atol is None)

    def magnitude(self, bits: int) -> float:
        """Return a kernel's peak as a number."""
        code, size = ("<d", 8) if self.dtypes[1] in _WIDE_PEAKS else ("<f", 4)
        return float(struct.unpack(code, max(bits, 0).to_bytes(size, "little"))[0])

    @property
    def extras(self) -> dict[str, Array]:
        return {"baseline": self.baseline, "where": self.where}

    @property
    def is_annotated(self) -> bool:
        """Whether the kernels for columns are needed, as they are for a baseline or a mask."""
        if self.baseline is not None or self.where is not None:
            return True
        return type(self.actual) is Column or type(self.expected) is Column

    @property
    def are_arrays(self) -> bool:
        """Whether both are plain and on the host, as are a baseline and a mask."""
        if type(self.baseline) is Column or type(self.where) is Column:
            return False
        return isinstance(self.actual, np.ndarray) and isinstance(self.expected, np.ndarray)

    def run(self, name: str, *numbers: float) -> Sequence[Array]:
        """Return the results of a kernel that takes the pair and its tolerance."""
        if self.is_annotated:
            return getattr(kernels, f"column_{name}")(
                self.equal_nan, *self[:4], *numbers, **self.extras
            )
        return getattr(kernels, name).call(self.equal_nan or None, None, *self[:4])

    @property
    def can_be_cut(self) -> bool:
        return not any(isinstance(n, Column) for n in (*self[:2], self.baseline, self.where))

    def cut(self, block: Block) -> Operands:
        """Return a block of plain tensors."""
        named = {"actual": self.actual, "expected": self.expected, **self.extras}
        own = {name: block_of(n, cut(block, n.shape)) for name, n in named.items() if n is not None}
        return self._replace(**own)

    def scaled_sums(self, exponents: Sequence[int]) -> Sequence[Array]:
        operands = *self[:2], *(2.0**-each for each in exponents)
        if self.is_annotated:
            return kernels.column_scaled_sums(True, *operands, **self.extras)
        return kernels.scaled_sums.call(None, None, *operands)

    def at(self, index: Index) -> Values:
        """Return a pair as Python's numbers."""
        if type(self.actual) is type(self.expected) is np.ndarray:
            return self.actual.item(index), self.expected.item(index)
        return _at(self.actual, index), _at(self.expected, index)

    def at_each(self, indices: Sequence[Index]) -> list[Values]:
        """Return several pairs of two plain tensors, with one wait."""
        values = read_all([*self[:2]] * len(indices), [n for index in indices for n in [index] * 2])
        return [*zip(values[::2], values[1::2], strict=True)]


@functools.cache
def default_tolerances(*types: str) -> tuple[float, ...]:
    """Return the looser of two dtypes' rtol and atol."""
    return tuple(map(max, *(_TOLERANCES.get(dtypes.part_of(each), (0.0, 0.0)) for each in types)))


def is_too_long(value: Array) -> bool:
    """Say whether 64 bits would lose some of a Python integer or duration."""
    if type(value) is datetime.timedelta:
        return bool(value.microseconds % 1000) and abs(value // value.resolution) >= 2**63
    return type(value) is int and not -(2**63) <= value < 2**64


def tensor(value: Array, name: str) -> Array:
    """Return an operand as `Operands` holds it."""
    if (array := plain_array(value)) is not None:
        return array
    if isinstance(value, datetime.timedelta) and is_too_long(value):
        raise DTypeError(f"{name} has more microseconds than fit 64 bits; compare it with ==")
    return as_operand(fnuz.decoded(value, name), name)


def common_shape(actual: Array, expected: Array) -> Index:
    if (shape := tuple(actual.shape)) != tuple(expected.shape):
        cause = f"actual has shape {shape} and expected has shape {tuple(expected.shape)}"
        raise ShapeError(f"{cause}; diff does not broadcast, so reshape one or use np.broadcast_to")
    return shape


def require_fit(shape: Index, baseline: Array, where: Array) -> None:
    """Refuse a baseline or a mask, if not None, that is not for tensors of this shape."""
    if baseline is not None and (own := tuple(baseline.shape)) != shape:
        cause = f"baseline has shape {own} and expected has shape {shape}"
        raise ShapeError(f"{cause}; give the result of the same computation")
    if where is not None and not fits(own := tuple(where.shape), shape):
        cause = f"where has shape {own} and expected has shape {shape}"
        raise ShapeError(f"{cause}; give a mask with its leading axes, each of that size or of 1")


def mask_of(where: Array) -> Array:
    """Return `where` as `Operands` holds it."""
    dtype = dtype_name(where := tensor(where, "where"), "where")
    if not dtype.startswith(("bool", "int", "uint")):
        fix = "give True for the pairs to compare, such as `mask == 0` for an additive mask"
        raise DTypeError(f"where has dtype {dtype}; {fix}")
    return where


def extras_of(expected: Array, baseline: Array, where: Array) -> dict[str, Array]:
    """Return a baseline and a mask, or None for either, as `Operands` holds them."""
    baseline = None if baseline is None else tensor(baseline, "baseline")
    where = None if where is None else mask_of(where)
    require_fit(tuple(expected.shape), baseline, where)
    # Times are counted, not rounded, so a baseline has nothing to say of them.
    is_time = "time" in dtype_name(expected, "expected")
    return {"baseline": None if is_time else baseline, "where": where}


def number(given: Array) -> float | None:
    """Return a real number, or a tensor of one with no axes, as a float; or else None."""
    if not isinstance(given, numbers.Real) and getattr(given, "shape", None) == ():
        try:
            if isinstance(own := tensor(given, "it"), Column):
                return None
            given = read(own if place_of(own) is not Place.DASK else own.compute())
        except Error:
            return None
    try:
        return float(given) if isinstance(given, numbers.Real) else None
    except OverflowError:
        return float("inf") if given > 0 else None


def tolerance(name: str, given: object) -> float:
    if (value := given if type(given) is float else number(given)) is None or not value >= 0:
        raise OptionError(f"{name} is {given!r}; give zero or a positive number, or None")
    return value


def unravel(flat: int, shape: Index) -> Index:
    if len(shape) == 1:
        return (flat,)
    if len(shape) == 2:
        return divmod(flat, shape[1])
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def _at(value: Array, index: Index) -> Any:
    return value.at(index) if isinstance(value, Column) else read(value, index)
