"""Lowers the search for the keys at some ranks, for the CPU."""

from tvm import tirx

from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.te.broadcasting import unravel
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence, when


def task(tile: Tile) -> Statement:
    """Find each result a bit at a time."""
    nest, (name, _), scatter = tile.nest, tile.nest.definition.sinks, tile.nest.definition.scatter
    assert scatter
    place, extents = nest.definition.memory[name], nest.definition.extents
    along = [n if place.has_stride(axis, 0) else 1 for axis, n in enumerate(extents)]
    shape = [1 if place.has_stride(axis, 0) else n for axis, n in enumerate(extents)]
    key, rank, found, below = (nest.allocate("word", "int64") for _ in range(4))

    def read(at: list[Expr]) -> Statement:
        return nest.element(
            lambda own, _: nest.read(own, tuple(at)),
            lambda own, _, value: store(key if own == name else rank, value.astype("int64")),
        )

    def result(index: Expr) -> Statement:
        at, bits = unravel(index, shape), 8 * place.itemsize

        def bit(number: Expr) -> Statement:
            guess = tirx.Select(number == 0, ZERO, load(found) | (int64(1) << (bits - 1 - number)))

            def count(step: Expr) -> Statement:
                own = read([a + b for a, b in zip(at, unravel(step, along), strict=True)])
                return sequence(
                    own, store(below, load(below) + (load(key) < guess).astype("int64"))
                )

            wanted = scatter.step("wanted", given=load(rank), length=scatter.step("length"))
            counted = store(below, ZERO), repeat("k", product(along), count)
            return sequence(*counted, when(load(below) <= wanted, store(found, guess)))

        written = store(nest.array(name), load(found).astype(place.dtype), place.index(at))
        return sequence(store(found, int64(-(1 << bits - 1))), repeat("bit", bits, bit), written)

    first, end = tile.share(product(shape))
    return repeat("result", end, result, first)
