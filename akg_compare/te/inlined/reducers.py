"""A TE reducer, in the form that schedules and lowering apply it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.expressions import Expr, substitute


class Partial(NamedTuple):
    """How a register gathers values. `flips` means that it gathers those that are false."""

    start: Expr
    merge: Callable[[Expr, Expr], Expr]
    flips: bool = False

    @property
    def dtype(self) -> str:
        return str(self.start.ty.dtype)

    def add(self, partial: Expr, value: Expr) -> Expr:
        # The other way round, LLVM gives a float maximum a masked store, which is slow on AMD's.
        return self.merge((tirx.Not(value) if self.flips else value).astype(self.dtype), partial)

    def total(self, partial: Expr) -> Expr:
        return partial ^ tirx.const(1, self.dtype) if self.flips else partial


class Reducer(NamedTuple):
    """A stage's `CommReducer`, and the dtype that its values have before they join the total."""

    combiner: te.CommReducer
    value_dtype: str
    stops_early: bool
    # If it packs bits: the bit that each of eight elements goes to.
    bits: tuple[int, ...] = ()
    # For a fold: its result, in terms of the combiner's left side; and what goes with each value,
    # which is constants or an index.
    finish: Expr = None
    rest: Sequence[Expr] = ()
    position: Memory | None = None
    # The position of each element, if it stops early only for those after its total.
    bound: Memory | None = None
    # Whether it is an upper bound on the keys of the next sink, as `Reduction` says.
    is_ceiling: bool = False

    @property
    def starts(self) -> list[Expr]:
        """The words of no elements."""
        return list(self.combiner.identity_element)

    @property
    def dtypes(self) -> list[str]:
        return [str(each.ty.dtype) for each in self.starts]

    def finished(self, words: Sequence[Expr]) -> Expr:
        return substitute(self.finish, dict(zip(self.combiner.lhs, words, strict=True)))

    @property
    def finds_place(self) -> bool:
        """Whether an index goes with a total that threads share."""
        return len(self.combiner.result) == 2 and self.finish is None

    @property
    def gives_totals(self) -> bool:
        return not self.bits and not self.finds_place

    @property
    def identity(self) -> Expr:
        return self.combiner.identity_element[0]

    @property
    def bare(self) -> Callable[[Expr, Expr], Expr] | None:
        """The node, such as `tirx.Add`, if the total is that alone of two totals."""
        result, lhs, rhs = self.combiner.result[0], self.combiner.lhs[0], self.combiner.rhs[0]
        a, b = getattr(result, "a", None), getattr(result, "b", None)
        return type(result) if lhs.same_as(a) and rhs.same_as(b) else None

    def combine(self, one: Sequence[Expr], other: Sequence[Expr]) -> list[Expr]:
        """Return two totals as one, with their indices if those are given."""
        given = [*zip(self.combiner.lhs, one, strict=False)]
        given += zip(self.combiner.rhs, other, strict=False)
        values = {var: value.astype(var.ty.dtype) for var, value in given}
        return [substitute(each, values) for each in list(self.combiner.result)[: len(one)]]

    def merge(self, one: Expr, other: Expr) -> Expr:
        return self.combine([one], [other])[0]

    def partial(self, most: int, least_bytes: int) -> Partial:
        """Return the narrowest way to gather up to `most` values, so that a vector holds many."""
        if (bare := self.bare) is None:
            return Partial(self.identity, self.merge)
        if self.value_dtype == "bool" and bare in (tirx.Add, tirx.Max, tirx.Min):
            most, merge = (most, tirx.Add) if bare is tirx.Add else (1, tirx.BitwiseOr)
            size = next(n for n in (1, 2, 4, 8) if n >= least_bytes and most < 256**n)
            # LLVM does not vectorise a loop that gathers successes, so gather failures.
            return Partial(tirx.const(0, f"uint{8 * size}"), merge, flips=bare is tirx.Min)
        if self.value_dtype in dtypes.UNSIGNED and bare is tirx.Max:
            return Partial(tirx.const(0, self.value_dtype), tirx.Max)
        if bare is tirx.Add and self.value_dtype in dtypes.INTEGERS:
            fits = most * 256 ** dtypes.itemsize(self.value_dtype) < 2**31
            return Partial(tirx.const(0, "int32") if fits else self.identity, tirx.Add)
        return Partial(self.identity, self.merge)
