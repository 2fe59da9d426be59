"""Asks the real library for a step's dtype, or its error, on stand-ins of one element."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated.value import Step
from akg_compare.frontend.spellings.common import dtype_of, rank_of
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Traced, is_python, library_of, plain, type_of

# The keywords that are no operands.
OPTIONS = words("""axis correction ddof decimals device dim dtype equal_nan invert keepdim keepdims
    right rounding_mode side unbiased assume_unique alpha rtol atol inplace minlength""")


class Model(NamedTuple):
    """An array, or a NumPy scalar if it has no library and no axes."""

    dtype: str
    rank: int
    library: str
    is_weak: bool


class Question(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def asked(self, make: Callable[[Model], Any]) -> Any:
        """Call the function, with an array made of each model."""

        def made(value: Any) -> Any:
            if isinstance(value, Model):
                return make(value)
            return tuple(map(made, value)) if type(value) is tuple else value

        return self.function(*made(self.arguments), **{k: made(n) for k, n in self.keywords})


def described(value: Any) -> Any:
    """Return a model of an array, or a sample of a number that only the call knows."""
    value = getattr(value, "_items", value) if isinstance(value, Traced) else value
    if isinstance(value, list | tuple):
        return tuple(map(described, value))
    if isinstance(value, Traced) and is_python(value):
        return dtypes.SCALAR_TYPES[type_of(value)](1)
    if isinstance(value, Traced) or (
        hasattr(value, "ndim") and not isinstance(value, type | np.dtype)
    ):
        return Model(dtype_of(value), rank_of(value), *library_of(value)[:2])
    return value


def question(function: Callable[..., Any], step: Step, operands: int | None = None) -> Question:
    """Return a step as a call. Only so many of its first arguments are operands, or else all."""
    known = {
        key: described(each if is_operand(key, operands) else plain(each))
        for key, each in step.operands.items()
    }
    arguments = tuple(each for key, each in known.items() if isinstance(key, int))
    return Question(function, arguments, tuple(n for n in known.items() if isinstance(n[0], str)))


def is_operand(key: int | str, operands: int | None = None) -> bool:
    return key not in OPTIONS if isinstance(key, str) else operands is None or key < operands


def answer(library: str, ask: Callable[[Question], Any], asked: Question, settings: Any) -> Any:
    """Return `ask(asked)`, or raise the library's own refusal as ours."""
    # The text tells apart numbers that compare equal, such as 1 and True.
    found = _answer(ask, asked, repr(asked[1:]), settings)
    if isinstance(found, Exception):
        cause = str(found).partition("\n")[0].rstrip(". ")
        fix = "convert the operands, or write the step with NumPy's function, which has its rules"
        raise DTypeError(f"{library} refuses this step ({cause}); {fix}")
    return found


@functools.lru_cache(maxsize=4096)
def _answer(ask: Callable[[Question], Any], asked: Question, *_key: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ask(asked)
    except Exception as error:
        return error.with_traceback(None)
