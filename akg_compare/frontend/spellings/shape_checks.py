"""Checks of the operands that NumPy does not broadcast."""

from __future__ import annotations

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import can_cast, dtype_of, rank_of, sizes_differ
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import Operand, Traced, array, fresh, is_python, lift
from akg_compare.ir import aggregates, nodes
from akg_compare.ir.shapes import sizes


def differ(one: Operand, other: Operand) -> bool:
    """Say whether two operands' shapes are known to differ."""
    return rank_of(one) != rank_of(other) or sizes_differ(lift(one), lift(other))


def exactly(value: Operand, like: Operand, name: str) -> Traced:
    """Return `value`, which must have the shape of `like`."""
    own = trace()
    if differ(value, like):
        shapes = (tuple(own.value_of(n, -1) for n in own.shape_of(lift(m))) for m in (value, like))
        raise ShapeError("{} has the shape {}; give it the shape {}".format(name, *shapes))
    # Only the call knows a length that the data decides, or a size of a compiled kernel.
    if not sizes_differ(lift(value), lift(like), if_unknown=True):
        return array(value)
    return common.by_element(lambda n, m: nodes.fitting(n, m, "mask"), array(value), array(like))


def is_empty(value: Operand) -> bool:
    """Say whether an operand is known to have no elements."""
    own = trace()
    return not all(own.value_of(sizes.is_positive(n), 1) for n in own.shape_of(lift(value)))


def element(value: Operand, dtype: str) -> Traced:
    """Convert an element that is set alone. A signed dtype takes a NumPy scalar only if it fits."""
    is_scalar = type(value) is Traced and value._storage.is_scalar and not value._library
    is_scalar = (is_scalar and not is_python(value)) or isinstance(value, np.generic)
    if is_scalar and dtype in dtypes.SIGNED and not can_cast(dtype_of(value), dtype, "safe"):
        return fresh(aggregates.fitted(lift(np.real(value)), dtype))
    return common.typed(value, dtype)


def for_out(out: Operand | None, result: Operand, may_widen: bool = False) -> Traced:
    """Return the result of a function that is no ufunc, if its `out=` can take it as it is."""
    if out is None or isinstance(result, tuple):
        return result
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    own, given = dtype_of(result), dtype_of(out)
    if own != given and not (may_widen and can_cast(own, given, "safe")):
        cause = f"out is {given} and the result {own}, which may change how NumPy computes it"
        raise TraceError(f"{cause}; write out[...] = result, or pass dtype=np.{given}")
    return exactly(result, out, "the result for out")
