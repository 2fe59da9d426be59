"""Atomic memory operations, which TIR has no words for on the CPU."""

from __future__ import annotations

from tvm import ir, tirx

from akg_compare.schedules.statements import Buffer, Expr, Statement, address

_INSTRUCTIONS = {
    "add": "atomicrmw add ptr %at, {int} %value monotonic",
    "or": "atomicrmw or ptr %at, {int} %value monotonic",
    "max": "atomicrmw umax ptr %at, {int} %value monotonic",
    "swap": "atomicrmw xchg ptr %at, {int} %value acq_rel",
    "read": "load atomic {int}, ptr %at acquire, align {bytes}",
}
_FUNCTIONS = "\n".join(
    f"define i{bits} @atomic_{name}{bits}(ptr %at, i{bits} %value) {{\n"
    f"  %old = {instruction.format(int=f'i{bits}', bytes=bits // 8)}\n  ret i{bits} %old\n}}"
    for name, instruction in _INSTRUCTIONS.items()
    for bits in (8, 64)
)


def provided_to(body: Statement) -> Statement:
    """Return a function's body with the operations defined, to be inlined."""
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(_FUNCTIONS), body)


def exchange(name: str, buffer: Buffer, index: Expr, value: Expr) -> Expr:
    """Apply `add`, `or`, `max` or `swap` to an element, and return what it held."""
    symbol = f"atomic_{name}{buffer.dtype.bits}"
    return tirx.call_extern(str(buffer.dtype), symbol, address(buffer, index), value)


def update(name: str, buffer: Buffer, index: Expr, value: Expr) -> Statement:
    """Apply an operation of `exchange`, or `put`, which only stores."""
    return tirx.Evaluate(exchange("swap" if name == "put" else name, buffer, index, value))


def fence() -> None:
    """Return no statement: `swap` and `read` order memory themselves."""


def read(buffer: Buffer, index: Expr) -> Expr:
    """Return an element that another thread may be writing."""
    return exchange("read", buffer, index, tirx.const(0, str(buffer.dtype)))
