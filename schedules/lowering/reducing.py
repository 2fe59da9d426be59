"""What both targets' reductions share: how values combine, and the record of an `argmax`."""

from __future__ import annotations

from types import ModuleType

from tvm import tirx

from akg_compare.schedules.lowering.nest import Nest
from akg_compare.schedules.statements import (
    Buffer,
    Expr,
    Statement,
    int64,
    load,
    sequence,
    store,
    when,
)

HIGHEST_INDEX = 2**63 - 1

_COMBINE = {"any": tirx.BitwiseOr, "all": tirx.BitwiseAnd, "count": tirx.Add, "max": tirx.Max}


def identity(op: str, dtype: str) -> Expr:
    """Return what a reduction of no elements gives."""
    return tirx.const(int(op == "all"), dtype)


def combine(op: str, total: Expr, value: Expr) -> Expr:
    """Return `total` with one more value, in the dtype of `total`."""
    return _COMBINE[op](total, value.astype(total.ty.dtype))


def share(atomics: ModuleType, op: str, array: Buffer, index: Expr, value: Expr) -> Statement:
    """Fold a value into an element of a result that other threads fold into too."""
    name = {"count": "add", "max": "max"}.get(op, "put")
    folded = atomics.update(name, array, index, value.astype(array.dtype))
    return when(value != identity(op, str(value.ty.dtype)), folded)


class Record:
    """An `argmax` so far, in three words: the key, the index's rank, and a lock."""

    _KEY, _RANK, _LOCK = map(int64, range(3))

    def __init__(self, atomics: ModuleType, nest: Nest, array: Buffer) -> None:
        self._atomics, self._array = atomics, array
        self._best = nest.allocate("best", "uint64")

    def if_beaten(self, key: Expr, index: Expr, then: Statement) -> Statement:
        """Run `then` if the record has a lower key, or this key at a later index."""
        atomics, best = self._atomics, load(self._best)
        is_earlier = self._rank(index) > atomics.read(self._array, self._RANK)
        is_better = tirx.any(key > best, tirx.all(key == best, is_earlier))
        look = store(self._best, atomics.read(self._array, self._KEY))
        return when(key != key_of(0), sequence([look, atomics.fence(), when(is_better, then)]))

    def offer(self, key: Expr, index: Expr) -> Statement:
        """Make this the record if it is the best so far."""
        atomics, array = self._atomics, self._array
        # The rank goes first, so that whoever reads a key without the lock reads a rank as recent.
        write = [
            atomics.update("put", array, self._RANK, self._rank(index)),
            atomics.fence(),
            atomics.update("put", array, self._KEY, key),
        ]
        is_locked = atomics.exchange("swap", array, self._LOCK, key_of(1)) == key_of(1)
        return sequence(
            [
                tirx.While(is_locked, sequence([])),
                atomics.fence(),
                self.if_beaten(key, index, sequence(write)),
                atomics.fence(),
                atomics.update("swap", array, self._LOCK, key_of(0)),
            ]
        )

    @staticmethod
    def _rank(index: Expr) -> Expr:
        return (int64(HIGHEST_INDEX) - index).astype("uint64")


def key_of(number: int) -> Expr:
    return tirx.const(number, "uint64")
