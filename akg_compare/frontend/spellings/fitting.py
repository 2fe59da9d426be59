"""Checks of the operands that NumPy does not broadcast."""

from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError
from akg_compare.frontend.spellings.common import (
    by_element,
    can_cast,
    dtype_of,
    into,
    rank_of,
    typed,
)
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import Traced, array, fresh, is_python, lift
from akg_compare.ir import aggregates, nodes
from akg_compare.ir.shapes import sizes


def differ(one: Any, other: Any) -> bool:
    """Say whether two operands' shapes are known to differ."""
    own = trace()
    pairs = zip(*(own.shape_of(lift(each)) for each in (one, other)), strict=False)
    unlike = (own.value_of(sizes.differs(*pair), 0) for pair in pairs)
    return rank_of(one) != rank_of(other) or any(unlike)


def exactly(value: Any, like: Any, name: str) -> Traced:
    """Return `value`, which must have the shape of `like`."""
    own = trace()
    if differ(value, like):
        shapes = (tuple(own.value_of(n, -1) for n in own.shape_of(lift(m))) for m in (value, like))
        raise ShapeError("{} has the shape {}; give it the shape {}".format(name, *shapes))
    # Only the call knows a length that the data decides, or a size of a compiled kernel.
    shapes = (own.shape_of(lift(each)) for each in (value, like))
    if all(own.value_of(sizes.differs(*pair), 1) == 0 for pair in zip(*shapes, strict=True)):
        return array(value)
    return by_element(lambda n, m: nodes.fitting(n, m, "mask"), array(value), array(like))


def is_empty(value: Any) -> bool:
    """Say whether an operand is known to have no elements."""
    own = trace()
    return not all(own.value_of(sizes.is_positive(n), 1) for n in own.shape_of(lift(value)))


def element(value: Any, dtype: str) -> Traced:
    """Convert an element that is set alone. A signed dtype takes a NumPy scalar only if it fits."""
    is_scalar = type(value) is Traced and value._storage.is_scalar and not value._library
    is_scalar = (is_scalar and not is_python(value)) or isinstance(value, np.generic)
    if is_scalar and dtype in dtypes.SIGNED and not can_cast(dtype_of(value), dtype, "safe"):
        return fresh(aggregates.fitted(lift(np.real(value)), dtype))
    return typed(value, dtype)


def for_out(out: Any, result: Any, may_widen: bool = False) -> Any:
    """Return the result of a function that is no ufunc, if its `out=` can take it as it is."""
    if out is None or isinstance(result, tuple):
        return result
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    own, given = dtype_of(result), dtype_of(out)
    if own != given and not (may_widen and can_cast(own, given, "safe")):
        cause = f"out is {given} and the result {own}, which may change how NumPy computes it"
        raise TraceError(f"{cause}; write out[...] = result, or pass dtype=np.{given}")
    return exactly(result, out, "the result for out")


def written(result: Any, out: Any, may_widen: bool = False) -> Any:
    return result if out is None else into(out, for_out(out, result, may_widen))


def widened(a: Any, dtype: Any, out: Any) -> Any:
    """Return the `dtype=` of a total, for which an `out=` that holds the elements stands."""
    out = out[0] if isinstance(out, tuple) else out
    is_wider = out is not None and can_cast(dtype_of(a), dtype_of(out), "safe")
    return dtype_of(out) if dtype is None and is_wider else dtype
