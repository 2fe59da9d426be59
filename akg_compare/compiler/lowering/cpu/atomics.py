"""Atomic memory operations, which TIR lacks on the CPU."""

from tvm import ir, tirx

from akg_compare.te.tir.buffers import Buffer, address
from akg_compare.te.tir.expressions import Expr
from akg_compare.te.tir.statements import Statement

# The reducers that one operation applies, by their node and dtype.
NATIVE = {(tirx.Add, "int64"): "add", (tirx.Add, "uint64"): "add"}

_RETURN_OLD = {
    "add": "(ptr %at, {0} %a) {{ %old = atomicrmw add ptr %at, {0} %a monotonic",
    "arrive": "(ptr %at, {0} %a) {{ %old = atomicrmw add ptr %at, {0} %a acq_rel",
    "or": "(ptr %at, {0} %a) {{ %old = atomicrmw or ptr %at, {0} %a monotonic",
    "swap": "(ptr %at, {0} %a) {{ %old = atomicrmw xchg ptr %at, {0} %a acq_rel",
    "read": "(ptr %at) {{ %old = load atomic {0}, ptr %at acquire, align {1}",
    "compare_and_swap": "(ptr %at, {0} %a, {0} %b) {{"
    " %pair = cmpxchg ptr %at, {0} %a, {0} %b monotonic monotonic"
    " %old = extractvalue {{{0}, i1}} %pair, 0",
}
_FUNCTIONS = "\n".join(
    f"define i{bits} @atomic_{name}{bits}{text.format(f'i{bits}', bits // 8)} ret i{bits} %old }}"
    for name, text in _RETURN_OLD.items()
    for bits in (8, 32, 64)
)


def provided_to(body: Statement) -> Statement:
    """Return a function's body with the operations defined, to be inlined."""
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(_FUNCTIONS), body)


def apply(name: str, pointer: Expr, *values: Expr) -> Expr:
    """Apply an operation to an integer, and return what that held."""
    dtype = values[0].ty.dtype
    return tirx.call_extern(str(dtype), f"atomic_{name}{dtype.bits}", pointer, *values)


def update(name: str, buffer: Buffer, index: Expr, value: Expr) -> Statement:
    """Apply an operation, or `put`, which stores what any other writer would."""
    return tirx.Evaluate(apply("swap" if name == "put" else name, address(buffer, index), value))


def is_last(buffer: Buffer, index: Expr, tasks: Expr) -> Expr:
    """Count this task as done. The last to be counted sees all that the others wrote."""
    return apply("arrive", address(buffer, index), tirx.const(1, "int64")) == tasks - 1


def read(pointer: Expr, dtype: str) -> Expr:
    """Return an integer that another thread may be writing."""
    return tirx.call_extern(dtype, f"atomic_read{ir.PrimType(dtype).dtype.bits}", pointer)


def fence() -> None:
    """Return no statement: `swap` and `read` order memory themselves."""
