"""CUDA's atomic memory operations, with the interface of the CPU's."""

from __future__ import annotations

from tvm import tirx

from akg_compare.schedules.statements import Buffer, Expr, Statement, address, pointer_type, store

_FUNCTIONS = {"add": "atomicAdd", "max": "atomicMax", "swap": "atomicExch"}


def exchange(name: str, buffer: Buffer, index: Expr, value: Expr) -> Expr:
    """Apply `add`, `max` or `swap` to a 64-bit element, and return what it held."""
    pointer = tirx.reinterpret(pointer_type("uint64"), address(buffer, index))
    return tirx.call_extern("uint64", _FUNCTIONS[name], pointer, value.astype("uint64"))


def update(name: str, buffer: Buffer, index: Expr, value: Expr) -> Statement:
    """Apply an operation of `exchange`, or `put`, which only stores."""
    if name == "put" and buffer.dtype.bits == 8:
        # There is no atomic on bytes, and every writer of a flag writes the same value.
        return store(buffer, value, index)
    return tirx.Evaluate(exchange("swap" if name == "put" else name, buffer, index, value))


def read(buffer: Buffer, index: Expr) -> Expr:
    """Return an element that another block may be writing, past the caches."""
    return tirx.call_extern(str(buffer.dtype), "__ldcv", address(buffer, index))


def fence() -> Statement:
    return tirx.Evaluate(tirx.call_extern("int32", "__threadfence"))
