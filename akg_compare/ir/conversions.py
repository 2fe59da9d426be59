"""Conversion of a node to any dtype, with one rounding and a defined result for every value."""

from akg_compare import dtypes
from akg_compare.ir.nodes import Node, join, literal, parts, select
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.scalars import encoded

# These are stored, never computed in: a step widens to float32 and rounds its result back.
NARROW_FLOATS = ("float16", "bfloat16", *dtypes.FLOAT8)


def convert(node: Node, dtype: str) -> Node:
    """Return `node` as `dtype`, as NumPy's `astype` does."""
    if node.dtype == dtype:
        return node
    if node.is_weak:
        return _from_python(node, dtype)
    if dtype == "bool":
        first, *rest = (widen(part).differs(0) for part in parts(node))
        return first | rest[0] if rest else first
    if dtype in dtypes.COMPLEX:
        real, *imag = (convert(part, dtypes.part_of(dtype)) for part in parts(node))
        return join(real, imag[0] if imag else literal(0, real.dtype))
    source = widen(parts(node)[0])
    if dtype in NARROW_FLOATS:
        return _to_float32_once(source).cast(dtype)
    if dtype in dtypes.INTEGERS and source.dtype in dtypes.FLOATS:
        return _truncate(source, dtype)
    return source.cast(dtype)


def widen(node: Node) -> Node:
    """Return `node` in a dtype that primitives compute in, with the same value."""
    if node.is_weak:
        return convert(node, dtypes.WEAK_DEFAULT[node.dtype])
    return node.cast("float32") if node.dtype in NARROW_FLOATS else node


def _from_python(scalar: Node, dtype: str) -> Node:
    if dtype == "bool":
        return encoded(scalar, Encoding("truth", "bool"))
    if dtype in dtypes.INTEGERS and not dtypes.is_inexact(scalar.dtype):
        return encoded(scalar, Encoding("exact", dtype))
    real = encoded(scalar, Encoding("real", "float64"))
    if scalar.dtype == "weak_complex":
        return convert(join(real, encoded(scalar, Encoding("imag", "float64"))), dtype)
    return convert(real, dtype)


def _to_float32_once(node: Node) -> Node:
    """Reach float32 so that rounding further is the same as rounding `node` directly."""
    if node.dtype == "float32" or dtypes.itemsize(node.dtype) <= 2:
        return node.cast("float32")
    return Node(Op.ROUND_TO_ODD, (node.cast("float64"),), "float32")


def _truncate(value: Node, dtype: str) -> Node:
    """Drop the fraction. Out of range the machines differ, so all of them follow x86."""
    wide = "int32" if dtype == "int32" or dtypes.itemsize(dtype) < 4 else "int64"
    limit = 2.0 ** (8 * dtypes.itemsize(wide) - 1)

    def whole(number: Node) -> Node:
        return select(abs(number) < limit, number, -limit).cast(wide).cast(dtype)

    if dtype == "uint64":
        return select(value >= limit, whole(value - limit) ^ (1 << 63), whole(value))
    return whole(value)
