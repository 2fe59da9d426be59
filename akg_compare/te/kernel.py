"""Writes one kernel's expression as TE, for a layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.plan.layout import Layout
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


class Frame:
    """Gathers the tensors of a kernel with this layout."""

    def __init__(self, layout: Layout) -> None:
        self._accesses = layout.accesses
        self._sizes = [te.var(f"size{axis}", "int64") for axis in range(layout.rank)]
        self.extents = [*self._sizes[:-1], layout.short_axis or self._sizes[-1]]
        self.strides = [
            [te.var(f"stride{n}_{a}", "int64") if s is None else s for a, s in enumerate(own)]
            for n, (own, _) in enumerate(layout.accesses)
        ]
        self._inputs: list[Placed] = []
        self._outputs: list[Placed] = []

    def input(self, slot: int, dtype: str) -> stages.Value:
        # A broadcast axis has one element, and the stages' indices keep to it.
        still, width = self.still_axes(slot), dtypes.width(dtype)
        shape = [1 if axis in still else size for axis, size in enumerate(self.extents)]
        strides = [width if axis in still else s for axis, s in enumerate(self.strides[slot])]
        parts = [te.placeholder(shape, stored(dtype), f"in{slot}") for _ in range(width)]
        self._inputs += self._placed(slot, parts, strides)
        return tuple(parts) if width > 1 else as_bool(parts[0]) if dtype == "bool" else parts[0]

    def output(self, slot: int, parts: Sequence[te.Tensor]) -> None:
        self._outputs += self._placed(slot, parts, self.strides[slot])

    def still_axes(self, slot: int) -> tuple[int, ...]:
        """Return the axes along which an input is broadcast, or an output is reduced."""
        return tuple(axis for axis, s in enumerate(self._accesses[slot].strides) if s == 0)

    def stages(self, scalars: Sequence[Any], may_be_in_place: bool) -> Stages:
        free = (stride for each in self.strides for stride in each if not isinstance(stride, int))
        parameters = (*scalars, *self._sizes, *free)
        return Stages(self._inputs, self._outputs, tuple(self.extents), parameters, may_be_in_place)

    def _placed(self, slot: int, parts: Sequence[te.Tensor], own: Sequence[Any]) -> list[Placed]:
        rest = len(parts), tuple(own), self._accesses[slot].is_dense
        return [Placed(tensor, slot, part, *rest) for part, tensor in enumerate(parts)]


def define(signature: Signature) -> Stages:
    """Return the unscheduled kernel."""
    (terms, sinks), layout = signature
    scalars = [te.var(f"scalar{term.detail}", "int64") for term in terms if term.op is Op.SCALAR]
    frame = Frame(layout)
    values: dict[int, stages.Value] = {}
    for position, term in enumerate(terms):
        if term.op is Op.INPUT:
            values[position] = frame.input(term.place, term.dtype)
        elif term.op is Op.SCALAR:
            values[position] = _unpacked(scalars[term.place], term.dtype)
        else:
            values[position] = stages.of_term(terms, position, values)
    for slot, sink in enumerate(sinks, len(layout.accesses) - len(sinks)):
        value = values[sink.term]
        parts = value if isinstance(value, tuple) else [value]
        frame.output(slot, [_sunk(sink, spread(n, frame.extents), frame, slot) for n in parts])
    shared = {term.dtype for term in terms if term.op is Op.INPUT} & {sink.dtype for sink in sinks}
    return frame.stages(scalars, may_be_in_place=bool(shared))


def stored(dtype: str) -> str:
    # A bool is a byte in memory: any value of it may come in, and TVM miscompiles bool vectors.
    return "uint8" if dtype == "bool" else elements.carrier(dtypes.part_of(dtype))


def _unpacked(bits: Any, dtype: str) -> te.Tensor:
    value = tirx.reinterpret(dtype, bits) if dtype == "float64" else bits.astype(dtype)
    return compute((), lambda _: value, "scalar")


def spread(value: stages.Value, extents: Sequence[Any]) -> te.Tensor:
    if isinstance(value, te.Tensor):
        return broadcast_to(value, extents)
    return compute(extents, lambda _: value, "constant")


def _sunk(sink: Sink, value: te.Tensor, frame: Frame, slot: int) -> te.Tensor:
    if sink.reduction is None:
        return elementwise("store", lambda element: element.astype(stored(sink.dtype)), value)
    form = REDUCTIONS[sink.reduction].form
    if form is Form.BITS:
        return reductions.bits(sink.reduction, sink.dtype, value)
    if form is Form.PLACE:
        return reductions.place(sink.reduction, sink.dtype, value, frame.strides[slot])
    return reductions.totals(
        Reduce(sink.reduction, frame.still_axes(slot), True), sink.dtype, value
    )
