"""What one element does with a table, as statements: no `compute` can loop on its data.

A loop or a branch that depends only on a table is the same for all elements, so that a schedule
can take a vector of them through it. No routine reads outside its table, whatever that holds.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple

from tvm import ir, tirx

from akg_compare import dtypes
from akg_compare.ir.arithmetic import as_number
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.lookups import LISTED_VALUES
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import FewValues, Op
from akg_compare.ir.reductions import BLOCK, REDUCTIONS, SET_ROOM, SET_SPARSITY
from akg_compare.te import elements
from akg_compare.te.rules import applied, typed
from akg_compare.te.tir.buffers import Buffer, address, load, local, store
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, int64, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# The start of the name of a local that is the same for every element.
UNIFORM = "uniform"
# Such a local, which gets the first of up to 32 consecutive indices. Others go one by one.
RUN_START = "uniform_run_start"
# The end of the name of a local that lies between 0 and the length of the routine's table.
INDEX = "index"
# The start of the name of an atomic operation, which each target's lowering supplies.
ATOMIC = "akg.atomic."

# Up to this many edges, or values of a set, are compared one after another.
_FEW_EDGES, _FEW_VALUES = 48, 16
assert LISTED_VALUES >= _FEW_VALUES
# Listed values are compared this many at a time.
_AT_ONCE = 4
# A set starts with its kind, its lowest key and the distance to its highest. Kind 0 is empty.
_KIND, _LOW, _SPAN, _HEADER = range(4)
_LIST, _BITMAP, _HASHED = 1, 2, 3
_GOLDEN, _MIXER = 0x9E3779B1, 0x85EBCA6B


class LookupTable(NamedTuple):
    """A buffer of one axis, and the dtype that its elements stand for."""

    buffer: Buffer
    dtype: str

    @property
    def length(self) -> Expr:
        return self.buffer.shape[0].astype("int64")

    def __call__(self, index: Expr) -> Expr:
        """Load an element. A bool is a byte in memory."""
        value = load(self.buffer, index)
        return tirx.Cast("bool", value) if self.dtype == "bool" else value


class Locals:
    """A routine's locals. With `is_shared`, other threads write to its table too."""

    def __init__(self, is_shared: bool = False) -> None:
        self.locals: list[Buffer] = []
        self._is_shared = is_shared

    def local(self, name: str, dtype: str) -> Buffer:
        self.locals.append(local(name, dtype))
        return self.locals[-1]

    def named(self, name: str, value: Expr) -> tuple[Statement, Expr]:
        """Return a statement that stores a value in a new local, and a load of that."""
        return store(held := self.local(name, str(value.ty.dtype)), value), load(held)

    def around(self, *statements: Statement) -> Statement:
        """Allocate the locals for these statements."""
        return sequence(*map(tirx.AllocBuffer, self.locals), *statements)

    def set_bits(self, words: Buffer, index: Expr, bits: Expr) -> Statement:
        if self._is_shared:
            return tirx.Evaluate(_atomic("or", words, index, bits))
        return store(words, load(words, index) | bits, index)

    def claim(self, words: Buffer, index: Expr, word: Expr, seen: Buffer) -> Statement:
        """Put `word` in an empty place. `seen` gets what was there."""
        empty = tirx.const(0, str(words.dtype))
        if self._is_shared:
            return store(seen, _atomic("compare_and_swap", words, index, empty, word))
        taken = when(load(seen) == empty, store(words, word, index))
        return sequence(store(seen, load(words, index)), taken)


def _atomic(name: str, words: Buffer, index: Expr, *values: Expr) -> Expr:
    return tirx.call_extern(str(words.dtype), ATOMIC + name, address(words, index), *values)


def gathered(statements: Statement) -> list[Buffer]:
    """Return the tables that routines read at an `INDEX`, which a schedule may keep close by."""
    loads = (
        (n.source, all_of(n.indices, ir.TensorLoad)) for n in all_of(statements, ir.TensorLoad)
    )
    found = (table for table, inner in loads if any(n.source.name == INDEX for n in inner))
    return [*dict.fromkeys(found)]


def count_bits(scope: Locals, bits: LookupTable, block: Expr) -> tuple[Statement, Expr]:
    """Count the bits that are set in one block."""
    count, first = scope.local("count", "int64"), block * (BLOCK // 64)

    def add(word: Expr) -> Statement:
        return store(count, load(count) + tirx.popcount(load(bits.buffer, word)).astype("int64"))

    words = repeat("word", smaller(first + BLOCK // 64, bits.length), add, start=first)
    return sequence(store(count, ZERO), words), load(count)


def search(
    is_right: bool, few: int, scope: Locals, edges: LookupTable, x: Expr
) -> tuple[Statement, Expr]:
    """Count the edges before `x`: one by one if they are `few`, or else by binary search."""
    dtype, found = str(x.ty.dtype), scope.local(INDEX, "int64")
    count, left = scope.local("count", "int32"), scope.local(f"{UNIFORM}_{INDEX}", "int64")

    def edge_at(index: Expr) -> Expr:
        return applied(lambda n: convert(widen(as_number(n)), dtype), (edges(index), edges.dtype))

    def precedes(index: Expr) -> Expr:
        """Any edge that is a number precedes a NaN."""
        return applied(lambda a, b: ~(a > b if is_right else a >= b), *typed(edge_at(index), x))

    def is_number(value: Expr) -> Expr:
        return applied(lambda own: own.equals(own), *typed(value)) if "float" in dtype else True

    def add(index: Expr) -> Statement:
        added = store(count, load(count) + precedes(index).astype("int32"))
        return when(is_number(edge_at(index)), added)

    def advance(step: Expr) -> Statement:
        index = load(found) + step - 1
        moves = tirx.all(precedes(index), is_number(edge_at(index)))
        if is_right:
            # One comparison does, since a NaN is put last afterwards.
            moves = applied(operator.le, *typed(edge_at(index), x))
        return store(found, load(found) + tirx.Select(moves, step, ZERO))

    counting = store(count, tirx.const(0, "int32")), repeat("edge", edges.length, add)
    one_by_one = sequence(*counting, store(found, load(count).astype("int64")))
    half = load(left) >> int64(1)
    halving = tirx.While(load(left) > 1, sequence(advance(half), store(left, load(left) - half)))
    by_halves = sequence(store(found, ZERO), store(left, edges.length), halving, advance(int64(1)))
    result = tirx.Select(is_number(x), load(found), edges.length) if is_right else load(found)
    return when(edges.length <= few, one_by_one, by_halves), result


def take(scope: Locals, table: LookupTable, index: Expr) -> tuple[Statement, Expr]:
    """Load one element. An index outside the table, which is a fault, gets the last."""
    found, place = scope.local("found", str(table.buffer.dtype)), scope.local(INDEX, "int64")
    last = (table.length - 1).astype("uint64")
    inside = tirx.min(elements.reinterpret("uint64", index), last).astype("int64")
    nothing = store(found, elements.literal(0, str(found.dtype)))
    loaded = store(place, inside), store(found, load(table.buffer, load(place)))
    steps = when(table.length > 0, sequence(*loaded), nothing)
    return steps, LookupTable(found, table.dtype)(0)


def bit(scope: Locals, data: LookupTable, index: Expr, offset: Expr) -> tuple[Statement, Expr]:
    """Read a bit, counted from an offset. The elements of a run take theirs from one word."""
    start, word = scope.local(RUN_START, "int64"), scope.local(UNIFORM, "int64")
    place = scope.local(UNIFORM, "int64")
    first = load(place) >> int64(3)

    def bytes_at(places: Iterable[Expr]) -> Statement:
        each = (data(at).astype("int64") << int64(8 * n) for n, at in enumerate(places))
        return store(word, reduce(operator.or_, each))

    # Five bytes hold any 32 bits, but LLVM makes one load of eight.
    whole = bytes_at(first + n for n in range(8))
    last = bytes_at(smaller(first + n, data.length - 1) for n in range(5))
    found = store(start, index), store(place, load(start) + offset)
    steps = sequence(*found, when(first + 8 <= data.length, whole, last))
    bits = (load(word) >> (load(place) & int64(7))).astype("uint32")
    own = tirx.const(1, "uint32") << (index - load(start)).astype("uint32")
    return steps, (bits & own) != tirx.const(0, "uint32")


def update(name: str, table: LookupTable, value: Expr, target: Expr, source: Expr) -> Statement:
    """Store a value at `target`, combined with the one at `source` unless that is outside."""
    own = table.buffer

    def combined(before: Node, new: Node) -> Node:
        return convert(REDUCTIONS[name].combine(widen(before), widen(new)), table.dtype)

    def is_inside(index: Expr) -> Expr:
        return elements.reinterpret("uint64", index) < table.length.astype("uint64")

    total = applied(combined, (load(own, source), table.dtype), (value, table.dtype))
    steps = when(is_inside(source), store(own, total, target), store(own, value, target))
    return when(is_inside(target), steps)


class _Set:
    """A set's words. A hashed table holds `key ^ low`, so 0 is both empty and `low`."""

    def __init__(self, table: LookupTable, key: Expr, low: Expr) -> None:
        self.words, self.dtype = table.buffer, table.dtype
        self.room, self.width = table.length - _HEADER, 8 * dtypes.itemsize(table.dtype)
        self.values = tirx.truncdiv(table.length - SET_ROOM, int64(SET_SPARSITY))
        self.key, self.low = (elements.reinterpret(table.dtype, each) for each in (key, low))
        self.entry, self.offset = self.key ^ self.low, self.above_low(key)

    def above_low(self, key: Expr) -> Expr:
        key = elements.reinterpret(self.dtype, key)
        return elements.evaluate(Op.SUBTRACT, self.dtype, self.dtype, key, self.low)

    def word(self, number: int) -> Expr:
        return tirx.const(number, self.dtype)

    def place_of_bit(self, offset: Expr) -> tuple[Expr, Expr]:
        word = offset >> self.word(self.width.bit_length() - 1)
        return word.astype("int64") + _HEADER, offset & self.word(self.width - 1)

    def first_place(self) -> Expr:
        high = self.entry >> self.word(32) if self.width > 32 else self.word(0)
        halves = ((each.astype("uint32"), "uint32") for each in (high, self.entry))
        mixed = applied(lambda high, low: (high * _MIXER ^ low) * _GOLDEN, *halves)
        # By way of 32 bits, which tells LLVM that one narrow multiplication will do.
        reach = smaller(self.room, 2**31 - 1).astype("uint32").astype("int64")
        return (mixed.astype("int64") * reach >> int64(32)) + _HEADER

    def probe(self, place: Buffer, seen: Buffer, look: Statement) -> Statement:
        """Go from place to place until `look` has seen this entry or an empty place."""
        is_last = load(place) == self.room + (_HEADER - 1)
        after = tirx.Select(is_last, int64(_HEADER), load(place) + 1)
        is_other = tirx.all(load(seen) != self.word(0), load(seen) != self.entry)
        return sequence(look, tirx.While(is_other, sequence(store(place, after), look)))


def add_to_set(scope: Locals, table: LookupTable, *member: Expr) -> Statement:
    """Put one key into a set that starts as zeros, in the form that its size and range call for."""
    key, is_valid, index, low, high = member
    own = _Set(table, key, low)
    words, span = own.words, own.above_low(high)
    is_dense = own.place_of_bit(span)[0] < table.length
    kind = tirx.Select(own.values <= _FEW_VALUES, _LIST, tirx.Select(is_dense, _BITMAP, _HASHED))
    header = {_KIND: kind.astype(own.dtype), _LOW: own.low, _SPAN: span}
    word, bit = own.place_of_bit(own.offset)
    place, seen = scope.local("place", "int64"), scope.local("seen", own.dtype)
    claim = scope.claim(words, load(place), own.entry, seen)
    hashed = sequence(store(place, own.first_place()), own.probe(place, seen, claim))
    many = when(is_dense, scope.set_bits(words, word, own.word(1) << bit), hashed)
    noted = [when(load(words, at) != n, store(words, n, at)) for at, n in header.items()]
    # A value that another thread has just changed may lie outside the range.
    is_taken = tirx.all(is_valid, own.offset <= span)
    listed = store(words, tirx.Select(is_taken, own.key, own.low), index + _HEADER)
    added = when(own.values <= _FEW_VALUES, listed, when(is_taken, many))
    return sequence(when(is_taken, sequence(*noted)), added)


def is_member(
    scope: Locals, table: LookupTable, key: Expr, has_many: bool = False
) -> tuple[Statement, Expr]:
    """Look a key up in a set."""
    words, found = table.buffer, scope.local("found", table.dtype)
    own, span = _Set(table, key, load(words, _LOW)), load(words, _SPAN)
    place, seen = scope.local("place", "int64"), scope.local("seen", own.dtype)

    def matches(other: Expr) -> Expr:
        return (own.key == other).astype(own.dtype)

    def compare(index: Expr) -> Statement:
        # A count keeps its lanes wide, where LLVM would pack an `or` of masks at every step.
        return store(found, load(found) + matches(load(words, index + _HEADER)))

    word, _ = own.place_of_bit(tirx.min(own.offset, span))
    bit = (load(words, word) >> own.place_of_bit(own.offset)[1]) & own.word(1)
    probed = own.probe(place, seen, store(seen, load(words, load(place))))
    hit = store(found, matches(load(seen) ^ own.low) | matches(own.low))
    ways = {
        _LIST: repeat("value", own.values, compare),
        _BITMAP: store(found, tirx.Select(own.offset <= span, bit, own.word(0))),
        _HASHED: sequence(store(place, own.first_place()), probed, hit),
    }
    kinds = (_BITMAP, _HASHED) if has_many else ways
    chosen = (when(load(words, _KIND) == own.word(kind), ways[kind]) for kind in kinds)
    return sequence(store(found, own.word(0)), *chosen), load(found) != own.word(0)


def is_listed(
    scope: Locals, table: LookupTable, key: Expr, listed: FewValues, values: Buffer
) -> tuple[Statement, Expr]:
    """Compare a key with those of a few values. Of more than a few, `table` is the set."""
    count, found = values.shape[0].astype("int64"), scope.local("found", "uint32")
    last, steps = (count - 1).astype("uint32"), list[Statement]()

    def uniform(value: Expr) -> Expr:
        steps.append(store(held := scope.local(UNIFORM, str(value.ty.dtype)), value))
        return load(held)

    def member(index: Expr) -> list[Expr]:
        """Return a value's key, and whether any element can equal it."""
        known: list[tuple[Expr, str]] = []
        for op, operands, dtype, detail in listed.terms[:-1]:
            if op is Op.ARGUMENT:
                value = LookupTable(values, dtype)(tirx.min(index, last).astype("int64"))
            elif op is Op.LITERAL and isinstance(detail, int | float):
                value = elements.literal(detail, dtype)
            else:
                taken = (known[each][0] for each in operands)
                value = elements.evaluate(op, known[operands[0]][1], dtype, *taken)
            known.append((uniform(value), dtype))
        return [known[each][0] for each in listed.terms[-1][1]]

    def compare(turn: Expr) -> Statement:
        places = ((turn * _AT_ONCE + n).astype("uint32") for n in range(_AT_ONCE))
        keys, valid = zip(*map(member, places), strict=True)
        # A value that no element can equal takes another's key, so that elements need not ask.
        other = keys[0]
        for own, is_valid in zip(keys[1:], valid[1:], strict=True):
            other = uniform(tirx.Select(is_valid, own, other))
        equal = [key == uniform(tirx.Select(*n, other)) for n in zip(valid, keys, strict=True)]
        hit = tirx.Select(tirx.any(*equal), tirx.const(1, "uint32"), load(found))
        return sequence(*steps, when(tirx.any(*valid), store(found, hit)))

    few = repeat("turn", (count + (_AT_ONCE - 1)) >> int64(_AT_ONCE.bit_length() - 1), compare)
    looked_up, is_in_set = is_member(scope, table, key, has_many=True)
    many = sequence(looked_up, store(found, is_in_set.astype("uint32")))
    none = tirx.const(0, "uint32")
    chosen = when(count <= LISTED_VALUES, sequence(store(found, none), few), many)
    return chosen, load(found) != none


# Each takes a scope, a table and an element. It returns its statements, and then their result.
LOOKUPS: dict[str, Callable[..., tuple[Statement, Expr]]] = {
    "count_bits": count_bits,
    "search_left": partial(search, False, _FEW_EDGES),
    "search_right": partial(search, True, _FEW_EDGES),
    # For a GPU, whose threads load an edge each as fast as they all load the same one.
    "bisect_left": partial(search, False, 0),
    "bisect_right": partial(search, True, 0),
    "is_member": is_member,
    "is_listed": is_listed,
    "take": take,
    "bit": bit,
}
