"""What selections, scans and scatters share: the elements of a tile, taken in any order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import ThreadBlock
from akg_compare.compiler.lowering.nest import Nest
from akg_compare.ir.reductions import TILE
from akg_compare.te.broadcasting import unravel
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import Expr, ceil_div, int32, int64, product, smaller
from akg_compare.te.tir.statements import Statement, sequence, unrolled, when


class Builder:
    """Statements in the order in which they are added, among which values can be named."""

    def __init__(self) -> None:
        self._statements: list[Statement | None] = []

    def let(self, name: str, value: Expr) -> Expr:
        self.add(tirx.Bind(variable := tirx.Var(name, value.ty.dtype), value))
        return variable

    def add(self, *statements: Statement | None) -> None:
        self._statements += statements

    def then(self, *statements: Statement | None) -> Statement:
        return sequence(*self._statements, *statements)


class Origin:
    """Gives the coordinates of up to `TILE` elements from a flat index on, without dividing."""

    def __init__(self, code: Builder, first: Expr, extents: Sequence[Expr]) -> None:
        self._start = [code.let("origin", each) for each in unravel(first, extents)]
        self._axes = []
        for start, extent in zip(self._start[1:], map(int64, extents[1:]), strict=True):
            # A longer axis wraps at most once, as one of `TILE` elements does that ends with it.
            short = code.let("short", smaller(extent, TILE))
            lead = code.let("lead", int32(tirx.max(start - extent + short, int64(-TILE))))
            divisor = short.astype("uint32")
            whole = tirx.truncdiv(divisor + tirx.const(2**31 - 1, "uint32"), divisor)
            self._axes.append((start, extent, lead, code.let("reciprocal", whole)))

    def at(self, code: Builder, offset: Expr) -> list[Expr]:
        carry, at = int32(offset), []
        for start, extent, lead, reciprocal in self._axes[::-1]:
            reached = tirx.max(lead + carry, 0).astype("uint32").astype("uint64")
            wraps = int32(reached * reciprocal.astype("uint64") >> tirx.const(31, "uint64"))
            wraps = code.let("wraps", wraps)
            at.append(start + carry.astype("int64") - wraps.astype("int64") * extent)
            carry = wraps
        return [self._start[0] + carry.astype("int64"), *at[::-1]]


class Where(NamedTuple):
    """An element's index in C order, and its coordinates."""

    flat: Expr
    at: Sequence[Expr]


class FlatTile:
    """The `count` elements, at most `size`, from the flat index `first` on. `count` is an int32."""

    def __init__(self, code: Builder, nest: Nest, number: Expr, size: int) -> None:
        extents = nest.definition.extents
        self.number, self.first = number, code.let("first", number * size)
        self.count = code.let("count", int32(smaller(product(extents) - self.first, size)))
        self._origin = Origin(code, self.first, extents)

    def where(self, code: Builder, offset: Expr) -> Where:
        return Where(self.first + offset.astype("int64"), self._origin.at(code, offset))


def each_tile(
    block: ThreadBlock, size: int, take: Callable[[Builder, FlatTile], Statement]
) -> Statement:
    def one(number: Expr) -> Statement:
        code = Builder()
        return code.then(take(code, FlatTile(code, block.nest, number, size)))

    return block.turns(tiles_of(block.nest, size), one)


def tiles_of(nest: Nest, size: int) -> Expr:
    return ceil_div(product(nest.definition.extents), size)


def lanes_of(nest: Nest) -> int:
    """Return how many elements a thread loads before it works on any."""
    return next(int(loop.extent) for loop in nest.loops if loop.kind == tirx.ForKind.UNROLLED)


def evaluated(
    nest: Nest,
    lanes: int,
    exists: Callable[[Expr], Expr],
    where: Callable[[Builder, Expr], Where],
    take: Callable[[str, Expr, Expr], Statement],
) -> Statement:
    """Load a thread's elements, then give `take` each sink's name, the lane and the value."""
    inputs = nest.definition.inputs
    held = {name: nest.allocate("operand", place.dtype, lanes) for name, place in inputs.items()}

    def fetch(lane: Expr) -> Statement:
        code = Builder()
        flat, at = where(code, lane)
        for name, place in inputs.items():
            index = flat * place.width + place.part if place.is_dense else place.index(at)
            code.add(store(held[name], nest.fetch(place, index), lane))
        # Or the compiler would carry each register's old value round the loop.
        zeros = (store(each, tirx.const(0, str(each.dtype)), lane) for each in held.values())
        return when(exists(lane), code.then(), sequence(*zeros))

    def element(lane: Expr) -> Statement:
        own = nest.element(lambda n, _: load(held[n], lane), lambda n, _, x: take(n, lane, x))
        return when(exists(lane), own)

    return sequence(unrolled("lane", lanes, fetch), unrolled("lane", lanes, element))
