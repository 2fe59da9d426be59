"""CUDA's atomic memory operations, with the interface of the CPU's."""

from tvm import tirx

from akg_compare.te.tir.buffers import Buffer, address, pointer_type, store
from akg_compare.te.tir.expressions import Expr
from akg_compare.te.tir.statements import Statement

NATIVE = {(tirx.Add, "int64"): "add", (tirx.Add, "uint64"): "add", (tirx.Max, "uint64"): "max"}
_FUNCTIONS = {"add": "Add", "max": "Max", "or": "Or", "swap": "Exch", "compare_and_swap": "CAS"}


def apply(name: str, pointer: Expr, *values: Expr) -> Expr:
    """Apply an operation to 32 or 64 bits, and return what they held."""
    dtype = f"uint{values[0].ty.dtype.bits}"
    arguments = tirx.reinterpret(pointer_type(dtype), pointer), *(n.astype(dtype) for n in values)
    return tirx.call_extern(dtype, f"atomic{_FUNCTIONS[name]}", *arguments)


def update(name: str, buffer: Buffer, index: Expr, value: Expr) -> Statement:
    """Apply an operation, or `put`, which stores what any other writer would."""
    if name == "put":
        return store(buffer, value, index)
    return tirx.Evaluate(apply(name, address(buffer, index), value))


def read(pointer: Expr, dtype: str) -> Expr:
    """Return an element that another block may be writing, past the caches."""
    return tirx.call_extern(dtype, "__ldcv", pointer)


def fence() -> Statement:
    return tirx.Evaluate(tirx.call_extern("int32", "__threadfence"))
