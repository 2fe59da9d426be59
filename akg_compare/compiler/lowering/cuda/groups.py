"""A thread's group of elements: where each is, and moving them to and from registers."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence

from tvm import tirx

from akg_compare.compiler.lowering.nest import Coordinates, Nest
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, address, load, pointer_type, store, view
from akg_compare.te.tir.expressions import ZERO, Expr, both, int32, int64, product
from akg_compare.te.tir.statements import Statement, sequence, unrolled, when

# Given a register's number, and its element's index in a tensor or its value, returns what to do.
Visit = Callable[[Expr, Expr], Statement]


@dataclasses.dataclass(frozen=True)
class Space:
    """The axes that are tiled, of which there are `rank`. A group's `lanes` lie along the last.

    If the kernel has more axes, then either each lane has a short one of `depth` elements under
    it, or they are fused into the last.
    """

    nest: Nest
    rank: int
    lanes: int
    depth: int = 1
    vector_bytes: int = 16

    @property
    def is_fused(self) -> bool:
        return self.depth == 1 and self.rank < len(self.nest.definition.extents)

    @property
    def is_flat(self) -> bool:
        """Whether axes are fused whose lengths are not compiled in."""
        definition = self.nest.definition
        is_short = definition.short_axis and len(definition.extents) == self.rank + 1
        return self.is_fused and not is_short

    @property
    def extents(self) -> tuple[Expr, ...]:
        own, last = self.nest.definition.extents, self.rank - 1
        return (*own[:last], product(own[last:]) if self.is_fused else own[last])

    def shape(self, place: Memory) -> tuple[int, int]:
        """Return how many of a group's lanes, and of each lane's elements, differ in a tensor."""
        axes = range(self.rank - 1, len(place.strides) if self.is_fused else self.rank)
        lanes = 1 if all(place.has_stride(axis, 0) for axis in axes) else self.lanes
        return lanes, 1 if place.has_stride(-1, 0) else self.depth

    def size(self, place: Memory) -> int:
        return math.prod(self.shape(place))

    def register(self, place: Memory, element: Expr) -> Expr:
        """Return which of a tensor's registers goes with an element of the group."""
        (lanes, depth), (lane, under) = self.shape(place), self.split(element, self.depth)
        return (lane * depth if lanes > 1 else ZERO) + (under if depth > 1 else ZERO)

    @staticmethod
    def split(number: Expr, depth: int) -> tuple[Expr, Expr]:
        size = tirx.const(depth, number.ty.dtype)
        return tirx.truncdiv(number, size), tirx.truncmod(number, size)

    def is_run(self, place: Memory) -> bool:
        """Say whether the elements of neighbouring lanes lie side by side."""
        (lanes, depth), short = self.shape(place), self.nest.definition.short_axis
        if place.is_position or lanes * depth == 1:
            return False
        if self.is_flat:
            return place.is_dense
        if self.is_fused or depth > 1:
            spans_rows = place.has_stride(-2, (short or 0) * place.width)
            return spans_rows and place.has_stride(-1, place.width)
        return place.has_stride(self.rank - 1, place.width)

    def vector(self, place: Memory) -> int:
        """Return how many numbers one load or store moves."""
        run = self.size(place) * place.width * place.itemsize if self.is_run(place) else 1
        return max(math.gcd(run, self.vector_bytes) // place.itemsize, 1)

    def misalignment(self, place: Memory) -> Expr:
        """Return a number that is 0 if every group of a tensor can be moved in vectors."""
        if self.vector(place) == 1:
            return ZERO
        found = tirx.reinterpret("int64", address(self.nest.arrays[place.slot], place.start))
        for stride in place.strides[: self.rank - 1]:
            found |= int64(stride) * place.itemsize
        return found & int64(self.vector(place) * place.itemsize - 1)

    def index(self, place: Memory, at: Coordinates, under: Expr = ZERO) -> Expr:
        """Return where an element is in a tensor. It divides by no size that is not compiled in."""
        *outer, column = at
        rest = self.nest.definition.extents[self.rank - 1 :]
        if not self.is_fused:
            return place.index((*at, under)[: len(place.strides)])
        if self.is_run(place) or (self.is_flat and place.is_dense):
            return place.index((*outer, *[ZERO] * len(rest))) + column * place.width
        return place.index((*outer, *unravel(column, rest)))

    def offset(self, place: Memory, column: Expr, further: Expr, under: Expr) -> Expr:
        """Return how far on an element is that lies so many columns further."""
        outer = [ZERO] * (self.rank - 1)
        if not self.is_fused or self.is_run(place) or self.size(place) == 1:
            return self.index(place, (*outer, further), under) - place.start
        # Only the place in a short row matters, which takes no 64-bit division for each lane.
        short = self.nest.definition.extents[-1]
        lead = tirx.truncmod(column, int64(short)).astype("uint32")
        reached = lead + further.astype("uint32")
        rows, own = (n.astype("int64") for n in self.split(reached, short))
        return rows * place.strides[-2] + (own - lead.astype("int64")) * place.strides[-1]


class Group:
    """One step's elements: lane n is n * `distance` columns after `at`.

    If `count` is given, only that many lanes exist. `cursor(place)` gives the address of lane 0,
    where that is known without the coordinates. `phase` is a column at the same place in a short
    row, which no step changes.
    """

    def __init__(
        self,
        space: Space,
        at: Coordinates,
        distance: Expr = 1,
        count: Expr | None = None,
        cursor: Callable[[Memory], Expr] | None = None,
        phase: Expr | None = None,
    ) -> None:
        self.space, self.at, self.distance, self.count = space, at, distance, count
        self.size, self._cursor = space.lanes * space.depth, cursor
        self._phase = at[-1] if phase is None else phase

    def narrowed(self, distance: int, is_whole: bool) -> "Group":
        """Return the group where its distance is known, and perhaps that it lacks no lane."""
        found = copy.copy(self)
        found.distance, found.count = distance, None if is_whole else self.count
        return found

    def has_lane(self, lane: Expr) -> Expr:
        return True if self.count is None else int32(lane) < self.count

    def index(self, place: Memory, lane: Expr = ZERO, under: Expr = ZERO) -> Expr:
        column = self.at[-1] + (int32(lane) * self.distance).astype("int64")
        return self.space.index(place, (*self.at[:-1], column), under)

    def visit(self, place: Memory, act: Visit) -> Statement:
        """Visit the register of each of a tensor's elements that exists."""
        return self._each(place, lambda own, *at: act(own, self.index(place, *at)))

    def move(
        self, place: Memory, registers: Buffer, first: Expr, *, is_store: bool, is_wide: bool
    ) -> Statement:
        """Load or store a tensor's elements, from the register `first` on.

        With `is_wide` all lanes exist, side by side and aligned. Complex parts take turns.
        """
        if place.is_position:
            return self.visit(place, lambda own, index: store(registers, index, first + own))
        array, vector = self.space.nest.arrays[place.slot], self.space.vector(place)
        start = self._cursor(place) if self._cursor else address(array, self.index(place))
        if is_wide and vector > 1:
            return self._in_vectors(place, start, vector, registers, first, is_store)
        run, declared = view("run", place.dtype, start)

        def one(register: Expr, lane: Expr, under: Expr) -> Statement:
            offset = self.space.offset(place, self._phase, lane * self.distance, under)
            return _copy_element(place, run, offset, registers, first, register, is_store)

        return sequence(declared, self._each(place, one))

    def _each(self, place: Memory, act: Callable[[Expr, Expr, Expr], Statement]) -> Statement:
        lanes, depth = self.space.shape(place)

        def one(register: Expr) -> Statement:
            lane, under = self.space.split(register, depth)
            return when(self.has_lane(lane), act(register, lane, under))

        return unrolled("register", lanes * depth, one)

    def _in_vectors(
        self, place: Memory, start: Expr, lanes: int, registers: Buffer, first: Expr, is_store: bool
    ) -> Statement:
        # Narrow numbers are packed into words here, in half the instructions of the compiler's way.
        per_word = 4 // place.itemsize if place.itemsize < 4 <= lanes * place.itemsize else 1
        dtype = "uint32" if per_word > 1 else place.dtype
        numbers = self.space.size(place) * place.width
        words = self.space.nest.allocate("words", dtype, count := numbers // per_word)

        def pack(word: Expr) -> Statement:
            own = [load(registers, first + word * per_word + n) for n in range(per_word)]
            return store(words, _packed([each.astype(dtype) for each in own]), word)

        def unpack(number: Expr) -> Statement:
            word, part = self.space.split(number, per_word)
            own = load(words, word)
            own = own >> (part * 8 * place.itemsize).astype(dtype) if per_word > 1 else own
            return store(registers, own.astype(place.dtype), first + number)

        # TVM emits a wide access only at an index that it can see is aligned: so, at 0 of a view.
        (run, declared), step = view("run", dtype, start), lanes // per_word
        copies = [_copy(run, n, words, n, is_store, step) for n in range(0, count, step)]
        if is_store:
            return sequence(unrolled("word", count, pack), declared, *copies)
        return sequence(declared, *copies, unrolled("number", numbers, unpack))


class FlatGroup(Group):
    """Neighbouring elements of all the axes in C order, which may run over the ends of rows.

    `digits` are the coordinates of the flat index `first`.
    """

    def __init__(self, space: Space, first: Expr, digits: Sequence[Expr], count: Expr) -> None:
        super().__init__(space, (first,), 1, count)
        self._digits, self._extents = digits, space.nest.definition.extents
        self._is_in_one_row = digits[-1] + self.size <= self._extents[-1]

    def visit(self, place: Memory, act: Visit) -> Statement:
        if place.is_dense or self.space.size(place) == 1:
            return super().visit(place, act)
        start, step = place.index(self._digits), place.strides[-1]
        within_row = unrolled("lane", self.size, lambda lane: act(lane, start + lane * step))
        odometer = Odometer(self.space.nest, self._extents)

        def across_rows(lane: Expr) -> Statement:
            found = when(self.has_lane(lane), act(lane, place.index(odometer.digits)))
            return sequence(found, odometer.add([*[ZERO] * (len(self._digits) - 1), int64(1)]))

        slowly = sequence(odometer.set(self._digits), unrolled("lane", self.size, across_rows))
        return when(self._is_in_one_row, within_row, slowly)

    def move(
        self, place: Memory, registers: Buffer, first: Expr, *, is_store: bool, is_wide: bool
    ) -> Statement:
        if place.is_dense or place.is_position or self.space.size(place) == 1:
            return super().move(place, registers, first, is_store=is_store, is_wide=is_wide)
        array = self.space.nest.arrays[place.slot]
        singly = self.visit(
            place, lambda own, at: _copy_element(place, array, at, registers, first, own, is_store)
        )
        run = math.gcd(self.size * place.width * place.itemsize, self.space.vector_bytes)
        if not place.has_stride(-1, place.width) or run <= place.itemsize:
            return singly
        start = address(array, place.index(self._digits))
        is_whole = both(self._is_in_one_row, tirx.reinterpret("int64", start) & int64(run - 1) == 0)
        wide = self._in_vectors(place, start, run // place.itemsize, registers, first, is_store)
        return when(is_whole, wide, singly)


class Odometer:
    """Coordinates that are counted up with carries, since division is slow."""

    def __init__(self, nest: Nest, extents: Sequence[Expr]) -> None:
        self._extents, self._locals = extents, [nest.allocate("digit", "int64") for _ in extents]
        self.digits = [load(each) for each in self._locals]

    def set(self, digits: Sequence[Expr]) -> Statement:
        return sequence(*map(store, self._locals, digits))

    def add(self, digits: Sequence[Expr]) -> Statement:
        """Each digit but the first is below its extent, or is 1."""
        statements = [*map(store, self._locals, map(tirx.Add, self.digits, digits))]
        for axis in range(len(digits) - 1, 0, -1):
            (above, own), extent = self._locals[axis - 1 : axis + 1], self._extents[axis]
            carry = sequence(store(own, load(own) - extent), store(above, load(above) + 1))
            statements.append(when(load(own) >= extent, carry))
        return sequence(*statements)


def in_global(array: Buffer, index: Expr) -> Expr:
    """Return an element's address as a number. Given indices, NVRTC multiplies at each step."""
    return tirx.call_pure_extern("int64", "__cvta_generic_to_global", address(array, index))


def generic(at: Expr) -> Expr:
    """Return such a number as a pointer, which the compiler knows to be to global memory."""
    bits = at.astype("uint64")
    return tirx.call_pure_extern(pointer_type("void"), "__cvta_global_to_generic", bits)


def _packed(numbers: Sequence[Expr]) -> Expr:
    """Return one, two or four numbers side by side in a word."""

    def picked(low: Expr, high: Expr, picks: int) -> Expr:
        return tirx.call_pure_extern("uint32", "__byte_perm", low, high, picks)

    if len(numbers) == 4:
        numbers = [picked(numbers[at], numbers[at + 1], 0x40) for at in (0, 2)]
    return picked(numbers[0], numbers[1], 0x5410) if numbers[1:] else numbers[0]


def _copy_element(
    place: Memory,
    memory: Buffer,
    index: Expr,
    registers: Buffer,
    first: Expr,
    own: Expr,
    is_store: bool,
) -> Statement:
    at = first + own * place.width
    return sequence(
        *(_copy(memory, index + n, registers, at + n, is_store) for n in range(place.width))
    )


def _copy(
    memory: Buffer, index: Expr, registers: Buffer, own: Expr, is_store: bool, lanes: int = 1
) -> Statement:
    if is_store:
        return store(memory, load(registers, own, lanes), index, lanes)
    return store(registers, load(memory, index, lanes), own, lanes)
