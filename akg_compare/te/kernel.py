"""Writes one kernel's expression as TE, for a layout."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.plan.expressions import Sink
from akg_compare.ir.plan.layout import Layout, Shift
from akg_compare.ir.plan.scanning import Cut
from akg_compare.ir.plan.steps import Signature
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.ir.shapes.dims import Shape
from akg_compare.te import elements, externs, parallel, reductions, stages
from akg_compare.te.broadcasting import (
    Indices,
    Value,
    as_tensor,
    broadcast_to,
    compute,
    elementwise,
    parts_of,
)
from akg_compare.te.comparisons import as_bool
from akg_compare.te.tir.buffers import Buffer, load
from akg_compare.te.tir.expressions import ZERO, Expr, int64


class Placed(NamedTuple):
    """A tensor as one `part` of the `width` in each element of the kernel's array `slot`.

    An input that is a `compute` is a position, and has no memory.
    """

    tensor: te.Tensor
    slot: int
    part: int
    width: int
    strides: Shape
    is_dense: bool


class Stages(NamedTuple):
    """A kernel as TE. It is called with a pointer for each slot, and then `parameters`."""

    inputs: list[Placed]
    outputs: list[Placed]
    extents: Shape
    parameters: tuple[Expr, ...]
    may_be_in_place: bool
    # The arrays that are read whole, each with its one stride.
    tables: list[Placed]
    shifts: tuple[Shift, ...] = ()


class KernelBuilder:
    """Gathers the tensors of a kernel with this layout."""

    def __init__(self, layout: Layout) -> None:
        self._accesses, self._shifts = layout.accesses, layout.shifts
        self._sizes = [te.var(f"size{axis}", "int64") for axis in range(layout.rank)]
        self.extents = [*self._sizes[:-1], layout.short_axis or self._sizes[-1]]
        self.strides = [
            [te.var(f"stride{n}_{a}", "int64") if s is None else s for a, s in enumerate(own)]
            for n, (own, _) in enumerate(layout.accesses)
        ]
        self._inputs, self._outputs, self._tables = list[Placed](), list[Placed](), list[Placed]()
        self._numbers: list[Expr] = []

    def number(self, name: str) -> Expr:
        """Return one more parameter, which comes after the strides."""
        self._numbers.append(te.var(name, "int64"))
        return self._numbers[-1]

    def table(self, slot: int, dtype: str) -> te.Tensor:
        length, stride = self.number(f"length{slot}"), self.number(f"step{slot}")
        tensor = te.placeholder((length,), stored(dtype), f"table{slot}")
        self._tables.append(Placed(tensor, slot, 0, 1, (stride,), False))
        return tensor

    def position(self, slot: int, dtype: str) -> te.Tensor:
        def index(at: Indices) -> Expr:
            return sum((n * s for n, s in zip(at, self.strides[slot], strict=True)), start=ZERO)

        tensor = compute(self.extents, index, "position")
        self._inputs += self._placed(slot, [tensor], self.strides[slot])
        return tensor

    def slot_of(self, tensor: te.Tensor) -> int:
        return next(each.slot for each in self._inputs if each.tensor.op.same_as(tensor.op))

    def input(self, slot: int, dtype: str) -> Value:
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

    def stages(self, scalars: Sequence[Expr], may_be_in_place: bool) -> Stages:
        free = (stride for each in self.strides for stride in each if not isinstance(stride, int))
        parameters = (*scalars, *self._sizes, *free, *self._numbers)
        given = self._inputs, self._outputs, tuple(self.extents), parameters
        return Stages(*given, may_be_in_place, self._tables, self._shifts)

    def _placed(self, slot: int, parts: Sequence[te.Tensor], own: Sequence[Expr]) -> list[Placed]:
        rest = len(parts), tuple(own), self._accesses[slot].is_dense
        return [Placed(tensor, slot, part, *rest) for part, tensor in enumerate(parts)]


def define(signature: Signature) -> Stages:
    """Return the unscheduled kernel."""
    (terms, sinks), layout = signature
    scalars = [te.var(f"scalar{term.detail}", "int64") for term in terms if term.op is Op.SCALAR]
    frame = KernelBuilder(layout)
    sizes = [frame.number(f"number{term.detail}") for term in terms if term.op is Op.SIZE]
    arrays = {Op.INPUT: frame.input, Op.TABLE: frame.table, Op.POSITION: frame.position}
    numbers, values = {Op.SCALAR: scalars, Op.SIZE: sizes}, dict[int, Value]()
    for position, term in enumerate(terms):
        if term.op in arrays:
            values[position] = arrays[term.op](term.place, term.dtype)
        elif term.op in numbers:
            values[position] = _unpacked(numbers[term.op][term.place], term.dtype)
        else:
            values[position] = stages.of_term(terms, position, values)
    for slot, sink in enumerate(sinks, len(layout.accesses) - len(sinks)):
        frame.output(slot, _sunk(sink, values[sink.term], frame, slot))
    if any(sink.reduction and REDUCTIONS[sink.reduction].fold for sink in sinks):
        # Where tasks leave their parts of each total, and how many parts there may be.
        frame.number("workspace"), frame.number("parts")
    shared = {term.dtype for term in terms if term.op is Op.INPUT} & {sink.dtype for sink in sinks}
    return frame.stages(scalars, may_be_in_place=bool(shared))


def stored(dtype: str) -> str:
    # A bool is a byte in memory: any value of it may come in, and TVM miscompiles bool vectors.
    return "uint8" if dtype == "bool" else elements.carrier(dtypes.part_of(dtype))


def _unpacked(bits: Expr, dtype: str) -> te.Tensor:
    return as_tensor(tirx.reinterpret(dtype, bits) if dtype == "float64" else bits.astype(dtype))


def _sunk(sink: Sink, value: Value, frame: KernelBuilder, slot: int) -> list[te.Tensor]:
    """Return the parts of an output."""
    name, _, dtype = sink
    if name and REDUCTIONS[name].form is Form.SELECTION:
        return [_selected(part, value[1:], frame) for part in _stored(value[0], dtype, frame)]
    if name and REDUCTIONS[name].form is Form.BINS:
        index, *counted = parts_of(value)
        return [
            externs.bins(broadcast_to(index, frame.extents), frame.number("bins"), counted=counted)
        ]
    if name is None:
        return _stored(value, dtype, frame)
    if REDUCTIONS[name].form is Form.RUNNING_COUNT:
        return [parallel.running_count(value[0], value[1], dtype)]
    row, words = REDUCTIONS[name], [broadcast_to(each, frame.extents) for each in parts_of(value)]
    if row.form is Form.MARKS:
        return [parallel.marks(*words)]
    if row.form is Form.ATOMIC:
        return [parallel.atomic(name, words[0], words[1], frame.number("elements"))]
    if row.form is Form.SCAN:
        for each in ("totals", "is_last", *Cut._fields):
            frame.number(each)
        return [parallel.scan(name, words[0], dtype, next(iter(frame.still_axes(slot)), None))]
    if row.form is Form.BITS:
        return [reductions.bits(name, dtype, *words)]
    if row.form is Form.PLACE:
        return [reductions.place(name, dtype, words[0], frame.strides[slot])]
    if row.form is Form.RANKS:
        return [externs.ranks(*words)]
    if row.form is Form.ORDERED:
        return [externs.ordered(name, words, frame.number("elements"), dtype)]
    if row.form is Form.SET:
        return [externs.set_of(words, frame.number("words"), dtype, is_shared=True)]
    reduce = Reduce(name, frame.still_axes(slot), True)
    bound = frame.slot_of(words[1]) if row.is_bounded else None
    return [reductions.totals(reduce, dtype, *words, bound=bound)]


def _stored(value: Value, dtype: str, frame: KernelBuilder) -> list[te.Tensor]:
    parts = (broadcast_to(each, frame.extents) for each in parts_of(value))
    return [elementwise("store", lambda element: element.astype(stored(dtype)), n) for n in parts]


def _selected(values: te.Tensor, mask: Sequence[te.Tensor], frame: KernelBuilder) -> te.Tensor:
    """`mask` is each element's row, then the rows' bits and running counts, or their marks."""
    trailing = frame.still_axes(frame.slot_of(mask[0]))

    def is_kept(buffers: list[Buffer], at: Indices) -> Expr:
        row = tirx.BufferLoad(buffers[1], [*at, *[ZERO] * len(trailing)])
        if len(mask) == 2:
            return parallel.is_marked(buffers[2], row)
        word = load(buffers[2], row >> int64(6)) >> (row & int64(63)).astype("uint64")
        return tirx.Cast("bool", word & tirx.const(1, "uint64"))

    return externs.selection([values, *mask], len(frame.extents) - len(trailing), is_kept)
