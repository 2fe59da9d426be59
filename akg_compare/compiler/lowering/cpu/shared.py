"""A reduction's result that several of the CPU's threads update, with atomics."""

from collections.abc import Sequence

from tvm import tirx

from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.nest import Nest
from akg_compare.te.elements import reinterpret
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import Buffer, address, load, pointer_type, store
from akg_compare.te.tir.expressions import Expr, int64
from akg_compare.te.tir.statements import Statement, sequence, when

_TOTAL, _INDEX, _LOCK = map(int64, range(3))


class SharedResult:
    """An output that other threads write too.

    If its reducer finds a place, it is three numbers: the total, its index and a lock.
    """

    def __init__(self, nest: Nest, reducer: Reducer, array: Buffer) -> None:
        self._nest, self._reducer, self._array = nest, reducer, array
        self._dtype = str(array.dtype)

    def is_decided(self, index: Expr, position: Expr | None) -> Expr | None:
        """Return a test of whether elements from a bound's `position` on cannot change a total."""
        reducer = self._reducer
        if not reducer.stops_early or (reducer.bound and position is None):
            return None
        total = self._read(index)
        return (
            reducer.merge(total, position) != position
            if reducer.bound
            else total != reducer.identity
        )

    def fold(self, index: Expr, total: Expr) -> Statement:
        """Fold a total into an element."""
        reducer, total = self._reducer, total.astype(self._dtype)
        if reducer.stops_early and not reducer.bound:
            # Any other thread would store the same.
            folded = self._swap(index, total)
        elif reducer.bare is tirx.Add and self._dtype in ("int64", "uint64"):
            folded = builtins.update("add", self._array, index, total)
        else:
            folded = self._fold_by_retry(index, total)
        # By the bits, since TVM's `!=` is false on NaN.
        bits = (reinterpret(f"uint{self._array.dtype.bits}", n) for n in (total, reducer.identity))
        return when(tirx.NE(*bits), folded)

    def if_beaten(self, pair: Sequence[Expr], then: Statement) -> Statement:
        """Run `then` if this total and index would replace those that are there."""
        held = [self._nest.allocate("best", self._dtype) for _ in pair]
        best = [load(each) for each in held]
        merged = [each.astype(self._dtype) for each in self._reducer.combine(best, pair)]
        look = sequence(
            store(held[0], self._read(_TOTAL)),
            store(held[1], self._read(_INDEX)),
            when(tirx.any(*map(tirx.NE, merged, best)), then),
        )
        return when(pair[0].astype(self._dtype) != self._reducer.identity, look)

    def offer(self, pair: Sequence[Expr]) -> Statement:
        """Put this total and index there, if they are the best so far."""
        total, index = (each.astype(self._dtype) for each in pair)
        # The index goes first, so that whoever reads a total without the lock reads one as recent.
        write = sequence(self._swap(_INDEX, index), self._swap(_TOTAL, total))
        free, taken = (tirx.const(each, self._dtype) for each in (0, 1))
        is_locked = builtins.atomic("swap", address(self._array, _LOCK), taken) == taken
        lock = tirx.While(is_locked, sequence())
        return sequence(lock, self.if_beaten(pair, write), self._swap(_LOCK, free))

    def _read(self, index: Expr) -> Expr:
        return builtins.read(address(self._array, index), self._dtype)

    def _swap(self, index: Expr, value: Expr) -> Statement:
        return builtins.update("swap", self._array, index, value)

    def _fold_by_retry(self, index: Expr, total: Expr) -> Statement:
        """Compare and swap the aligned 32 or 64 bits that hold the element, until that succeeds."""
        width = self._array.dtype.bits
        own, whole = f"uint{width}", f"uint{max(width, 32)}"
        at = tirx.reinterpret("int64", address(self._array, index))
        lead = at & int64(3)
        pointer, shift = tirx.reinterpret(pointer_type(whole), at - lead), (lead * 8).astype(whole)
        seen, assumed = (self._nest.allocate(name, whole) for name in ("seen", "assumed"))
        old = self._nest.allocate("old", own)
        new = reinterpret(own, self._reducer.merge(reinterpret(self._dtype, load(old)), total))
        changed = load(assumed) ^ ((load(old) ^ new).astype(whole) << shift)
        swapped = builtins.atomic("compare_and_swap", pointer, load(assumed), changed)
        attempt = [
            store(assumed, load(seen)),
            store(old, (load(seen) >> shift).astype(own)),
            # A total that changes nothing is not written, so that many threads need not queue.
            when(changed != load(assumed), store(seen, swapped)),
        ]
        look = store(seen, builtins.read(pointer, whole))
        mismatch = store(assumed, load(seen) ^ tirx.const(1, whole))
        return sequence(look, mismatch, tirx.While(load(seen) != load(assumed), sequence(*attempt)))
