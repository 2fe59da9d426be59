"""`np.errstate` can make NumPy raise on a float, which no kernel does."""

import contextvars
from collections.abc import Iterator

import numpy as np

from akg_compare import dtypes
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Op, Reduce

_ARITHMETIC = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.FMOD, Op.FMA, Op.SQRT, Op.POW)


def _variable() -> contextvars.ContextVar[object]:
    np.seterr(all="ignore")
    (variable,) = contextvars.copy_context()
    return variable


# NumPy's error state, with no value until it is set. `np.geterr` takes as long as a small call.
ERROR_STATE = contextvars.Context().run(_variable)


def traps() -> tuple[str, ...]:
    """Return the kinds of error on which NumPy now does more than warn."""
    modes = np.geterr().items() if ERROR_STATE.get(None) else ()
    return tuple(kind for kind, mode in modes if mode not in ("ignore", "warn"))


def signals(node: Node) -> Iterator[str]:
    """Yield the kinds of error that NumPy's own step could signal."""
    is_float, source = dtypes.is_inexact(node.dtype), node.operands[0] if node.operands else node
    reduction = node.detail.name if isinstance(node.detail, Reduce) else ""
    if is_float and (node.op in _ARITHMETIC or "sum" in reduction or "order" in reduction):
        yield from ("invalid", "over", "under")
        if node.op in (Op.DIVIDE, Op.FMOD, Op.POW):
            yield "divide"
    elif node.op in (*_ARITHMETIC, Op.NEGATIVE) and not (node.rank or is_float):
        # Integer scalars signal, and integer arrays wrap round.
        yield "over"
    elif node.op is Op.CAST and source.dtype in dtypes.FLOATS and source.op is not Op.SCALAR:
        is_narrowed = dtypes.itemsize(node.dtype) < dtypes.itemsize(source.dtype)
        yield from ("invalid",) if not is_float else ("over", "under") if is_narrowed else ()
