"""The running totals of a reduction or a scan, on either target."""

from collections.abc import Sequence

from akg_compare.compiler.lowering.nest import Nest
from akg_compare.te.elements import reinterpret
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import ZERO, Expr
from akg_compare.te.tir.statements import Statement, sequence

# The bits of an infinite float32.
INFINITY = 0x7F800000


class RunningTotals:
    """Holds `size` totals. Each is one word or two, such as a maximum and its index."""

    def __init__(
        self, nest: Nest, name: str, starts: Sequence[Expr], size: int = 1, scope: str = "local"
    ) -> None:
        self.starts = starts
        self.words = [nest.allocate(name, str(each.ty.dtype), size, scope) for each in starts]

    def get(self, slot: Expr = ZERO) -> list[Expr]:
        return [load(each, slot) for each in self.words]

    def set(self, words: Sequence[Expr], slot: Expr = ZERO) -> Statement:
        return sequence(*(store(*pair, slot) for pair in zip(self.words, words, strict=True)))

    def clear(self, slot: Expr = ZERO) -> Statement:
        return self.set(self.starts, slot)

    def add(self, reducer: Reducer, words: Sequence[Expr], slot: Expr = ZERO) -> Statement:
        """Merge another total into one of these."""
        pairs = zip(self.words, reducer.combine(self.get(slot), words), strict=True)
        # The second word goes first, as it depends on the total so far.
        return sequence(*reversed([store(n, word.astype(str(n.dtype)), slot) for n, word in pairs]))


def to_int64(word: Expr) -> Expr:
    """Return a word's bits, for memory that holds words of any dtype."""
    bits = word.ty.dtype.bits
    return reinterpret("int64" if bits == 64 else f"uint{bits}", word).astype("int64")


def from_int64(cell: Expr, like: Expr) -> Expr:
    bits = like.ty.dtype.bits
    return reinterpret(str(like.ty.dtype), cell if bits == 64 else cell.astype(f"uint{bits}"))
