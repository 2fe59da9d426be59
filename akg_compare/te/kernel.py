"""Writes one kernel's expression as TE, for a layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.plan.passes import Sink
from akg_compare.plan.steps import Signature
from akg_compare.te import elements, reductions, stages
from akg_compare.te.broadcasting import broadcast_to, compute, elementwise
from akg_compare.te.comparisons import as_bool


class Placed(NamedTuple):
    """A tensor as one `part` of the `width` in each element of the kernel's array `slot`."""

    tensor: te.Tensor
    slot: int
    part: int
    width: int
    strides: tuple[Any, ...]
    is_dense: bool


class Stages(NamedTuple):
    """A kernel as TE. It is called with a pointer for each slot, and then `parameters`."""

    inputs: list[Placed]
    outputs: list[Placed]
    extents: tuple[Any, ...]
    parameters: tuple[Any, ...]
    may_be_in_place: bool


def define(signature: Signature) -> Stages:
    """Return the unscheduled kernel."""
    (terms, sinks), layout = signature
    scalars = [te.var(f"scalar{term.detail}", "int64") for term in terms if term.op is Op.SCALAR]
    sizes = [te.var(f"size{axis}", "int64") for axis in range(layout.rank)]
    extents = [*sizes[:-1], layout.short_axis or sizes[-1]]
    strides = [
        [te.var(f"stride{n}_{a}", "int64") if s is None else s for a, s in enumerate(each.strides)]
        for n, each in enumerate(layout.accesses)
    ]

    def placed(slot: int, parts: Sequence[te.Tensor], own: Sequence[Any]) -> list[Placed]:
        rest = len(parts), tuple(own), layout.accesses[slot].is_dense
        return [Placed(tensor, slot, part, *rest) for part, tensor in enumerate(parts)]

    inputs: list[Placed] = []
    values: dict[int, stages.Value] = {}
    for position, term in enumerate(terms):
        if term.op is Op.INPUT:
            slot, width = term.place, dtypes.width(term.dtype)
            # A broadcast axis has one element, and the stages' indices keep to it.
            axes = zip(extents, strides[slot], layout.accesses[slot].strides, strict=True)
            shape, own = zip(*((1, width) if f == 0 else (n, s) for n, s, f in axes), strict=True)
            parts = [te.placeholder(shape, _stored(term.dtype), f"in{slot}") for _ in range(width)]
            inputs += placed(slot, parts, own)
            loaded = as_bool(parts[0]) if term.dtype == "bool" else parts[0]
            values[position] = tuple(parts) if width > 1 else loaded
        elif term.op is Op.SCALAR:
            values[position] = _unpacked(scalars[term.place], term.dtype)
        else:
            values[position] = stages.of_term(terms, position, values)

    outputs: list[Placed] = []
    for slot, sink in enumerate(sinks, len(strides) - len(sinks)):
        value = values[sink.term]
        parts = [_spread(n, extents) for n in (value if isinstance(value, tuple) else [value])]
        outputs += placed(slot, [_sunk(sink, each, strides[slot]) for each in parts], strides[slot])
    free = (stride for each in strides for stride in each if not isinstance(stride, int))
    shared = {term.dtype for term in terms if term.op is Op.INPUT} & {sink.dtype for sink in sinks}
    return Stages(inputs, outputs, tuple(extents), (*scalars, *sizes, *free), bool(shared))


def _stored(dtype: str) -> str:
    # A bool is a byte in memory: any value of it may come in, and TVM miscompiles bool vectors.
    return "uint8" if dtype == "bool" else elements.carrier(dtypes.part_of(dtype))


def _unpacked(bits: Any, dtype: str) -> te.Tensor:
    value = tirx.reinterpret(dtype, bits) if dtype == "float64" else bits.astype(dtype)
    return compute((), lambda _: value, "scalar")


def _spread(value: stages.Value, extents: Sequence[Any]) -> te.Tensor:
    if isinstance(value, te.Tensor):
        return broadcast_to(value, extents)
    return compute(extents, lambda _: value, "constant")


def _sunk(sink: Sink, value: te.Tensor, strides: Sequence[Any]) -> te.Tensor:
    if sink.reduction is None:
        return elementwise("store", lambda element: element.astype(_stored(sink.dtype)), value)
    form = REDUCTIONS[sink.reduction].form
    if form is Form.BITS:
        return reductions.bits(sink.reduction, sink.dtype, value)
    if form is Form.PLACE:
        return reductions.place(sink.reduction, sink.dtype, value, strides)
    axes = tuple(a for a, stride in enumerate(strides) if isinstance(stride, int) and stride == 0)
    return reductions.totals(Reduce(sink.reduction, axes, True), sink.dtype, value)
