"""Asks torch or JAX for a step's dtype, or its error, on arrays of one element."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated.value import TracedStep
from akg_compare.frontend.libraries.rules import is_array, is_operand, items_of
from akg_compare.frontend.spellings import probing
from akg_compare.frontend.spellings.common import dtype_of, rank_of
from akg_compare.frontend.values import Traced, is_python, library_of, plain

T = TypeVar("T")


class ArrayType(NamedTuple):
    """An array, or a NumPy scalar if it has no library and no axes."""

    dtype: str
    rank: int
    library: str
    is_weak: bool


class Query(NamedTuple):
    """A call whose arrays are replaced by their types."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    keywords: tuple[tuple[str, object], ...]

    def call(self, make: Callable[[ArrayType], object]) -> Any:
        """Call the function, with an array made of each type."""

        def made(value: object) -> Any:
            if isinstance(value, ArrayType):
                return make(value)
            return tuple(map(made, value)) if type(value) is tuple else value

        return self.function(*made(self.arguments), **dict(made(self.keywords)))


def _abstract(value: object) -> object:
    """Return the type of an array, or a sample of a number that only the call knows."""
    if isinstance(value := items_of(value), list | tuple):
        return tuple(map(_abstract, value))
    if isinstance(value, Traced) and is_python(value):
        return probing.sample(value)
    if isinstance(value, Traced) or is_array(value):
        return ArrayType(dtype_of(value), rank_of(value), *library_of(value)[:2])
    return value


def query(function: Callable[..., object], step: TracedStep, operands: int | None = None) -> Query:
    """Return a step as a call. Only so many of its first arguments are operands, or else all."""
    given = {k: n if is_operand(k, operands) else plain(n) for k, n in step.operands.items()}
    arguments, named = step._replace(operands=given).split()
    return Query(function, _abstract(arguments), _abstract([*named.items()]))


def answer(library: str, ask: Callable[[Query], T], asked: Query, settings: Hashable) -> T:
    """Return `ask(asked)`, or raise the library's own error as ours."""
    # The text tells apart numbers that compare equal, such as 1 and True.
    found = _cached(ask, asked, repr(asked[1:]), settings)
    if isinstance(found, Exception):
        cause = str(found).partition("\n")[0].rstrip(". ")
        fix = "convert the operands, or write the step with NumPy's function, which has its rules"
        raise DTypeError(f"{library} refuses this step ({cause}); {fix}")
    return found


@functools.lru_cache(maxsize=4096)
def _cached(ask: Callable[[Query], object], asked: Query, *_key: Hashable) -> object:
    return probing.tried(ask, [asked], {})
