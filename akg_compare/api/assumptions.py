"""Comparisons of symbolic dimensions, and the assumptions that they are decided under."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import numpy.typing as npt

from akg_compare.dtypes import WEAK_TYPES
from akg_compare.errors import DivisionByZeroError, DTypeError, ShapeError, UndeterminedError
from akg_compare.ir.ops import COMPARISONS, Op
from akg_compare.ir.shapes import dims
from akg_compare.ir.shapes import rules as shapes
from akg_compare.ir.shapes.dims import Dim, Relation, Size
from akg_compare.runtime import cache

_PROVER = "akg_compare.compiler.prover"
_SIZES_TRIED = 256
_SEQUENCES = (list, tuple)

_scopes: contextvars.ContextVar[tuple[_Scope, ...]] = contextvars.ContextVar("scopes", default=())


def assume(*facts: Relation | bool) -> contextlib.AbstractContextManager[None]:
    """Take `facts` as true inside a `with` block, in this thread or asyncio task only.

    Each is a comparison of dimensions, such as `n < m`. Use the result in a `with` statement.
    Blocks nest. Facts that contradict each other, or those of an outer block, raise `ShapeError`.

    >>> n, m = ac.dim("n"), ac.dim("m")
    >>> with ac.assume(n < m):
    ...     ac.less(2 * n, 2 * m)
    True
    >>> with ac.assume(n == 3):
    ...     ac.equal(n * n, 9)
    True
    """
    relations = []
    for position, fact in enumerate(facts, 1):
        if isinstance(fact, Relation):
            relations.append(fact)
        elif not isinstance(fact, bool | np.bool_):
            cause = f"fact {position} is a {type(fact).__name__}, not a comparison of dimensions"
            fix = "pass each comparison on its own, as in ac.assume(n > 0, n < m)"
            raise DTypeError(f"{cause}; {fix}")
        elif not fact:
            # Sizes taken from a shape may be plain integers, which Python has already compared.
            raise ShapeError(f"the assumptions contradict: fact {position} is False; remove it")
    return _Scope(tuple(relations))


class _Scope:
    """Keeps no state between entry and exit, so it can be reused and shared between threads."""

    def __init__(self, facts: tuple[Relation, ...]) -> None:
        _refuse_contradiction(_current_facts() + facts)
        self.facts = facts

    def __enter__(self) -> None:
        _refuse_contradiction(_current_facts() + self.facts)
        _scopes.set((*_scopes.get(), self))

    def __exit__(self, *exception: object) -> None:
        # Generators can leave their blocks out of order, so this need not be the innermost.
        remaining = list(_scopes.get())
        if self in remaining:
            remaining.remove(self)
        _scopes.set(tuple(remaining))


def holds_dims(operand: object) -> bool:
    """Say whether this is a `Dim`, or nested lists, tuples or object arrays with one inside."""
    pending, seen = [operand], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Dim):
            return True
        is_array = isinstance(value, np.ndarray) and value.dtype.kind == "O"
        if (is_array or isinstance(value, _SEQUENCES)) and id(value) not in seen:
            seen.add(id(value))
            items = np.asarray(value).ravel() if is_array else cast(Sequence[object], value)
            # Long lists of plain numbers are common, and this test of them runs in C.
            if not WEAK_TYPES.keys() >= set(map(type, items)):
                pending.extend(items)
    return False


def compare(operator_name: str, input1: object, input2: object) -> bool | npt.NDArray[np.bool_]:
    """Compare dimensions and integers, or arrays of them, with broadcasting.

    Two single sizes give a `bool` and anything else a bool array. Every element is proved, or
    `UndeterminedError` is raised.

    >>> n = ac.dim("n")
    >>> compare("less", [n, 4], [n + 1, 2])
    array([ True, False])
    """
    operator = COMPARISONS[Op(operator_name)]
    left, right = _as_sizes(input1, "input1"), _as_sizes(input2, "input2")
    shape = shapes.broadcast((left.shape, right.shape), ("input1", "input2"))
    left, right = np.broadcast_to(left, shape), np.broadcast_to(right, shape)
    answers = np.empty(shape, bool)
    for index in itertools.product(*map(range, shape)):
        try:
            answers[index] = decide(Relation(operator, left[index], right[index]))
        except UndeterminedError as error:
            if not shape:
                raise
            raise UndeterminedError(f"at index {list(index)}, {error}") from None
    return answers if shape else bool(answers)


def decide(relation: Relation) -> bool:
    """Return the proved truth of `relation` under the current assumptions, or raise."""
    if not relation.symbols:
        return relation.evaluate({})
    return _decide(relation, _current_facts())


dims.register_decider(decide)


def _current_facts() -> tuple[Relation, ...]:
    return tuple(fact for scope in _scopes.get() for fact in scope.facts)


def _as_sizes(operand: object, argument: str) -> npt.NDArray[np.object_]:
    if isinstance(operand, np.ma.MaskedArray):
        raise DTypeError(f"{argument} is a masked array; fill it first, with .filled()")
    try:
        given = np.array(operand, dtype=object)
    except ValueError:
        raise DTypeError(f"{argument} is ragged; give its rows one length") from None
    sizes: list[Size] = []
    for value in given.reshape(-1):
        if isinstance(value, list | tuple | np.ndarray):
            raise DTypeError(f"{argument} is ragged; give its rows one length")
        sizes.append(dims.as_size(value, f"beside a dimension, each element of {argument}"))
    return np.array(sizes, dtype=object).reshape(given.shape)


@functools.lru_cache(maxsize=4096)
def _decide(relation: Relation, facts: tuple[Relation, ...]) -> bool:
    examples: dict[bool, str] = {}
    for sizes in _small_sizes(relation.symbols, facts):
        with contextlib.suppress(DivisionByZeroError, ShapeError):
            if (holds := relation.evaluate(sizes)) not in examples:
                examples[holds] = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        if len(examples) == 2:
            cause = f"it is true at {examples[True]} and false at {examples[False]}"
            break
    else:
        # An example rules out the opposite answer, whatever the prover would say of it.
        for answer in examples or (True, False):
            if cache.compiler().call(f"{_PROVER}:proves", relation if answer else ~relation, facts):
                return answer
        cause = "neither it nor its opposite could be proved"
    given = f" given {', '.join(map(str, facts))}" if facts else ""
    fix = f"state what is known about {', '.join(sorted(relation.symbols))} with ac.assume"
    raise UndeterminedError(f"cannot decide {relation}{given}: {cause}; {fix}")


@functools.lru_cache(maxsize=256)
def _refuse_contradiction(facts: tuple[Relation, ...]) -> None:
    impossible = cache.compiler().call(f"{_PROVER}:contradiction", facts)
    if impossible is not None:
        others = [str(fact) for fact in facts if fact != impossible]
        given = f" together with {', '.join(others)}" if others else ""
        cause = f"no whole numbers, zero or more, satisfy {impossible}{given}"
        raise ShapeError(f"the assumptions contradict: {cause}; correct or remove one of them")


def _small_sizes(symbols: frozenset[str], facts: tuple[Relation, ...]) -> Iterator[dict[str, int]]:
    """Yield a few assignments of small sizes that satisfy the facts."""
    names = sorted(symbols.union(*(fact.symbols for fact in facts)))
    values = range(max(2, int(_SIZES_TRIED ** (1 / len(names)))))
    for chosen in itertools.islice(itertools.product(values, repeat=len(names)), _SIZES_TRIED):
        sizes = dict(zip(names, chosen, strict=True))
        with contextlib.suppress(DivisionByZeroError, ShapeError):
            if all(fact.evaluate(sizes) for fact in facts):
                yield sizes
