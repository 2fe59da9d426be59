"""Short ways to declare, read and write TIR's one-dimensional buffers."""

from typing import Any

from tvm import ir, tirx

from akg_compare.te.tir.expressions import Expr, int64
from akg_compare.te.tir.statements import Statement

# A TIR buffer.
Buffer = Any


def local(name: str, dtype: str, size: int = 1, scope: str = "local") -> Buffer:
    """Return a buffer that `tirx.AllocBuffer` can put on the stack or in registers."""
    return tirx.decl_buffer([int64(size)], dtype, name, scope=scope, data_alignment=16, layout=None)


def flat(name: str, dtype: str) -> Buffer:
    """Return a buffer for memory of unknown size, aligned to its elements only."""
    return tirx.decl_buffer([int64(1)], dtype, name, data_alignment=1, layout=None)


def view(name: str, dtype: str, at: Expr) -> tuple[Buffer, Statement]:
    """Return a flat buffer that starts at an address, and its declaration."""
    buffer = flat(name, dtype)
    return buffer, tirx.DeclBuffer(buffer, data=tirx.reinterpret(pointer_type(dtype), at))


def pointer_type(dtype: str) -> ir.PointerType:
    return ir.PointerType(ir.PrimType(dtype), "global")


def load(buffer: Buffer, index: Expr = 0, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [_lanes(index, lanes)])


def store(buffer: Buffer, value: Expr, index: Expr = 0, lanes: int = 1) -> Statement:
    return tirx.BufferStore(buffer, value, [_lanes(index, lanes)])


def address(buffer: Buffer, index: Expr = 0) -> Expr:
    return tirx.address_of(load(buffer, index))


def _lanes(index: Expr, lanes: int) -> Expr:
    return int64(index) if lanes == 1 else tirx.Ramp(int64(index), int64(1), lanes)
