"""Writes TIR one statement after another, for routines whose control flow runs deep."""

import contextlib
from collections.abc import Callable, Iterator

from tvm import tirx

from akg_compare.te.tir.buffers import Buffer, load
from akg_compare.te.tir.expressions import Expr, int64
from akg_compare.te.tir.statements import Statement, sequence, when

Block = contextlib.AbstractContextManager[None]


class Steps:
    """A growing list of statements. A variable is a load, of a local or of any other element."""

    def __init__(self, allocate: Callable[[str, str, int], Buffer]) -> None:
        self._allocate, self._open = allocate, list[Statement]()

    @property
    def statement(self) -> Statement:
        return sequence(*self._open)

    def add(self, *statements: Statement) -> None:
        self._open += statements

    def var(self, name: str, value: Expr = 0) -> Expr:
        """Return a new variable, which may be a vector. A Python number is an int64."""
        dtype, _, lanes = str(int64(value).ty.dtype).partition("x")
        made = load(self._allocate(name, dtype, int(lanes or 1)), 0, int(lanes or 1))
        self.set(made, value)
        return made

    def set(self, variable: Expr, value: Expr) -> None:
        value = int64(value).astype(str(variable.ty.dtype))
        self.add(tirx.BufferStore(variable.source, value, variable.indices))

    def bump(self, variable: Expr, amount: Expr = 1) -> None:
        self.set(variable, variable + amount)

    def when(self, *conditions: Expr) -> Block:
        return self._nested(lambda body: when(tirx.all(*conditions), body))

    def otherwise(self) -> Block:
        """Open the other branch of the `when` that has just ended."""
        test = self._open.pop()
        return self._nested(lambda body: when(test.condition, test.then_case, body))

    def during(self, *conditions: Expr) -> Block:
        return self._nested(lambda body: tirx.While(tirx.all(*conditions), body))

    @contextlib.contextmanager
    def each(self, end: Expr, start: Expr = 0, step: int = 1) -> Iterator[Expr]:
        """Open a loop, and give its counter. `end` is read again for each turn."""
        counter = self.var("index", start)
        with self.during(counter < end):
            yield counter
            self.bump(counter, step)

    @contextlib.contextmanager
    def _nested(self, around: Callable[[Statement], Statement]) -> Iterator[None]:
        outer, self._open = self._open, []
        yield
        self._open = [*outer, around(self.statement)]
