"""Writes one kernel's expression as TE, for a layout, and says where its tensors lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.plan.passes import Sink
from akg_compare.plan.steps import Signature
from akg_compare.schedules.definition import Definition, Memory
from akg_compare.te import elements, stages
from akg_compare.te.broadcasting import broadcast_to, compute


def define(signature: Signature) -> Definition:
    """Return the unscheduled kernel."""
    (terms, sinks), layout = signature
    inputs = [term for term in terms if term.op == "input"]
    scalars = [te.var(f"scalar{term.detail}", "int64") for term in terms if term.op == "scalar"]
    sizes = [te.var(f"size{axis}", "int64") for axis in range(layout.rank)]
    extents = [*sizes[:-1], layout.short_axis or sizes[-1]]
    strides = [
        [
            te.var(f"stride{slot}_{axis}", "int64") if s is None else s
            for axis, s in enumerate(a.strides)
        ]
        for slot, a in enumerate(layout.accesses)
    ]
    memory: dict[str, Memory] = {}
    tensors: list[te.Tensor] = []

    def place(prefix: str, slot: int, dtype: str) -> list[str]:
        """Record where an array's parts are, and return their names."""
        names = [f"{prefix}{slot}", f"{prefix}{slot}_imag"][: 1 + (dtype in dtypes.COMPLEX)]
        for offset, name in enumerate(names):
            is_dense = layout.accesses[slot].is_dense
            memory[name] = Memory(
                slot, _stored(dtype), offset, len(names), tuple(strides[slot]), is_dense
            )
        return names

    values: dict[int, stages.Value] = {}
    for position, (op, _, dtype, slot) in enumerate(terms):
        if op == "input":
            fixed = layout.accesses[slot].strides
            shape = [1 if stride == 0 else n for n, stride in zip(extents, fixed, strict=True)]
            parts = [
                te.placeholder(shape, _stored(dtype), name) for name in place("in", slot, dtype)
            ]
            tensors += parts
            loaded = stages.as_bool(parts[0]) if dtype == "bool" else parts[0]
            values[position] = tuple(parts) if len(parts) > 1 else loaded
        elif op == "scalar":
            values[position] = _unpacked(scalars[slot], dtype)
        else:
            values[position] = stages.of_term(terms, position, values)

    for slot, sink in enumerate(sinks, len(inputs)):
        value = values[sink.term]
        written = value if isinstance(value, tuple) else (value,)
        for name, part in zip(place("out", slot, sink.dtype), written, strict=True):
            tensors += _sunk(sink, _written(part, extents, name), strides[slot])

    words = [*scalars, *sizes, *(s for each in strides for s in each if not isinstance(s, int))]
    may_be_in_place = bool({each.dtype for each in inputs} & {each.dtype for each in sinks})
    func = te.create_prim_func([*tensors, *words])
    return Definition(func, tuple(extents), memory, tuple(words), may_be_in_place)


def _stored(dtype: str) -> str:
    # A bool is a byte in memory: any value of it may come in, and TVM miscompiles bool vectors.
    return "uint8" if dtype == "bool" else elements.carrier(dtypes.part_of(dtype))


def _unpacked(word: Any, dtype: str) -> te.Tensor:
    value = tirx.reinterpret(dtype, word) if dtype == "float64" else word.astype(dtype)
    return compute((), lambda _: value, "scalar")


def _written(value: stages.Value, extents: Sequence[Any], name: str) -> te.Tensor:
    full = broadcast_to(value, extents)

    def element(index: Sequence[Any]) -> Any:
        loaded = full(*index) if isinstance(full, te.Tensor) else full
        return loaded.astype("uint8") if str(loaded.ty.dtype) == "bool" else loaded

    return compute(extents, element, name)


def _sunk(sink: Sink, written: te.Tensor, strides: Sequence[Any]) -> Sequence[te.Tensor]:
    if sink.op == "store":
        return [written]
    if sink.op == "packbits":
        return [stages.packbits(written)]
    if sink.op == "argmax":
        return stages.argmax(written, strides)
    axes = [axis for axis, stride in enumerate(strides) if isinstance(stride, int) and stride == 0]
    return [stages.reduce(sink.op, written, axes, keepdims=True)]
