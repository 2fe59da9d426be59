"""A thread's group of elements: where each is, and moving them to and from registers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from akg_compare.schedules.cuda import VECTOR_BYTES
from akg_compare.schedules.lowering.nest import Coordinates, Loop, Nest, counters_at, moved, unravel
from akg_compare.schedules.memory import Memory
from akg_compare.tir.buffers import Buffer, address, flat, load, pointer_type, store
from akg_compare.tir.expressions import ZERO, Expr, int64, product, smaller
from akg_compare.tir.statements import Statement, sequence, unrolled, when

# Given an element's number in the group and its index in a tensor, returns what to do.
Visit = Callable[[Expr, Expr], Statement]


class Group:
    """The unrolled loops of a nest, from the coordinates `at`. `count` of `size` elements exist."""

    def __init__(self, nest: Nest, loops: Sequence[Loop], at: Coordinates) -> None:
        self.nest, self.loops, self.at = nest, loops, at
        self.size: int = math.prod(loop.extent for loop in loops)
        self.count = tirx.Var("count", "int64")

    def enter(self, body: Statement) -> Statement:
        """Return `body`, run if the group has any element."""
        extents = self.nest.definition.extents
        is_inside = tirx.all(*(each < size for each, size in zip(self.at, extents, strict=True)))
        count = math.prod(self.nest.trips(loop, self.at) for loop in self.loops)
        return when(is_inside, sequence(tirx.Bind(self.count, int64(count)), body))

    def visit(self, place: Memory, act: Visit) -> Statement:
        """Visit every lane. Past `count` the index still exists, unless the tensor is dense."""

        def one(lane: Expr) -> Statement:
            at = self.at
            for loop, step in counters_at(lane, self.loops):
                last = self.nest.trips(loop, self.at) - 1
                at = moved(at, loop, step if isinstance(last, int) else smaller(step, last))
            return act(lane, place.index(at))

        return unrolled("lane", self.size, one)

    def run_of(self, name: str) -> tuple[Expr, Any] | None:
        """Return where a full group starts in a tensor and when it has no gaps, if it ever does."""
        place = self.nest.definition.memory[name]
        spans = len(self.loops) == 1 or self.nest.definition.spans_rows(name)
        axis = self.loops[-1].axis
        has_run = spans and axis is not None and place.has_stride(axis, place.width)
        return (place.index(self.at), True) if has_run else None

    def move(self, name: str, registers: Buffer, *, is_store: bool) -> Statement:
        """Load a tensor's elements, or store those that exist. Complex parts lie side by side."""
        place = self.nest.definition.memory[name]
        array = self.nest.arrays[place.slot]
        if place.is_position:
            return self.visit(place, lambda lane, index: store(registers, index, lane))

        def copy(memory: Buffer, index: Any, register: Any, lanes: int = 1) -> Statement:
            if is_store:
                return store(memory, load(registers, register, lanes), index, lanes)
            return store(registers, load(memory, index, lanes), register, lanes)

        def one(lane: Expr, index: Expr) -> Statement:
            slots = [lane * place.width + part for part in range(place.width)]
            copies = sequence(*(copy(array, index + part, slot) for part, slot in enumerate(slots)))
            if is_store:
                return when(lane < self.count, copies)
            # A guard is cheaper than a clamped index, but would stop equal loads from merging.
            zero = tirx.const(0, place.dtype)
            zeros = sequence(*(store(registers, zero, slot) for slot in slots))
            return when(lane < self.count if place.is_dense else True, copies, zeros)

        numbers = self.size * place.width
        widest = int(self.nest.loops[-1].annotations[VECTOR_BYTES])
        lanes = math.gcd(numbers * place.itemsize, widest) // place.itemsize
        run = self.run_of(name)
        if run is None or lanes < 2:
            return self.visit(place, one)
        start, has_no_gaps = run
        pointer = tirx.reinterpret(pointer_type(place.dtype), address(array, start))
        is_aligned = tirx.reinterpret("int64", pointer) & int64(lanes * place.itemsize - 1) == 0
        # TVM emits a wide access only at an index that it can see is aligned: so, at 0 of a view.
        view = flat("run", place.dtype)
        wide = [copy(view, index, index, lanes) for index in range(0, numbers, lanes)]
        is_whole = tirx.all(self.count == self.size, has_no_gaps, is_aligned)
        at_once = sequence(tirx.DeclBuffer(view, data=pointer), *wide)
        return when(is_whole, at_once, self.visit(place, one))


class FlatGroup(Group):
    """A group of a fused loop, from the flat index `first`. It may run over the end of a row."""

    def __init__(self, nest: Nest, loops: Sequence[Loop], first: Expr) -> None:
        self.extents = nest.definition.extents
        at = tuple(tirx.Var(f"at{axis}", "int64") for axis in range(len(self.extents)))
        super().__init__(nest, loops, at)
        self.first = first
        self.is_in_one_row = self.at[-1] + self.size <= self.extents[-1]

    def enter(self, body: Statement) -> Statement:
        left = product(self.extents) - self.first
        coordinates = map(tirx.Bind, self.at, unravel(self.first, self.extents))
        count = tirx.Bind(self.count, smaller(self.size, left))
        return when(left > 0, sequence(count, *coordinates, body))

    def run_of(self, name: str) -> tuple[Expr, Any] | None:
        place = self.nest.definition.memory[name]
        if place.is_dense:
            return self.first * place.width, True
        has_run = place.has_stride(-1, place.width)
        return (place.index(self.at), self.is_in_one_row) if has_run else None

    def visit(self, place: Memory, act: Visit) -> Statement:
        def evenly(start: Expr, step: Any, last: Expr | None = None) -> Statement:
            def one(lane: Expr) -> Statement:
                return act(lane, start + (lane if last is None else smaller(lane, last)) * step)

            return unrolled("lane", self.size, one)

        if place.is_dense:
            return evenly(self.first * place.width, place.width)
        if len(self.at) == 1 or all(place.has_stride(axis, 0) for axis in range(len(self.at))):
            return evenly(place.index(self.at), place.strides[-1], self.count - 1)
        within_row = evenly(place.index(self.at), place.strides[-1])
        return when(self.is_in_one_row, within_row, self._across_rows(place, act))

    def _across_rows(self, place: Memory, act: Visit) -> Statement:
        """Count the coordinates up as an odometer does, since division is slow."""
        digits = [self.nest.allocate("digit", "int64") for _ in self.at]
        advance = None
        for axis, digit in enumerate(digits):
            carry = when(load(digit) == self.extents[axis], sequence(store(digit, ZERO), advance))
            advance = sequence(store(digit, load(digit) + 1), carry)

        def one(lane: Expr) -> Statement:
            # Past the last element the odometer wraps to the first, which exists.
            return sequence(act(lane, place.index([load(digit) for digit in digits])), advance)

        return sequence(*map(store, digits, self.at), unrolled("lane", self.size, one))
