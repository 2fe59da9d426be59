"""`isinstance` and its kin, with the answers that they give without the decorator."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.frames import Table
from akg_compare.frontend.annotated.models import model_of
from akg_compare.frontend.annotated.value import AnnotatedArray
from akg_compare.frontend.spellings.common import dtype_of
from akg_compare.frontend.spellings.numbers import Either
from akg_compare.frontend.stand_ins import Items, Lookup, Unopened
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import Array, trace
from akg_compare.frontend.values import Result, Traced, is_python, plain

NAMES = frozenset({"isinstance", "isscalar", "iterable", "hasattr", "getattr", "type", "is_tensor"})
NAMES |= {"isMaskedArray", "isMA"}
_MAKERS: dict[str, Callable[[Array], Array]] = {
    "torch": lambda zero: sys.modules["torch"].zeros(zero.shape),
    "jax": lambda zero: sys.modules["jax"].numpy.zeros(zero.shape),
    "cupy": lambda zero: sys.modules["cupy"].empty(zero.shape),
    "dask": lambda zero: sys.modules["dask.array"].from_array(zero),
}


def _models(value: Array) -> list[object]:
    """Return a value of each type that the function could have here if it were not traced."""
    if isinstance(value, Items | Unopened):
        return [value._kind()]
    if isinstance(value, Lookup):
        return [value.view(np.ndarray)]
    if isinstance(value, Table):
        return [value._model()]
    if isinstance(value, AnnotatedArray) and value._label:
        return [model_of(value, is_operand=False)]
    if isinstance(value, AnnotatedArray):
        zero = np.zeros((1,) * value.ndim, value.dtype)
        return [zero[()] if value._valid is None else np.ma.MaskedArray(zero)]
    if isinstance(value, Either):
        return [model for each in value._choices for model in _models(each)]
    if not isinstance(value, Traced):
        return [value if type(value) is value.__class__ else getattr(value, "_module", value)]
    zero, facts = np.zeros((1,) * value.ndim, dtypes.to_numpy(dtype_of(value))), trace().facts
    if is_python(value):
        return [zero.item()]
    position = None if value._path else value._storage.position
    if position is not None and facts.libraries and (kind := facts.libraries[position].subclass):
        is_array = issubclass(kind, np.ndarray)
        return [zero.view(kind) if is_array else _MAKERS["torch"](zero).as_subclass(kind)]
    if value._library in _MAKERS:
        return [_MAKERS[value._library](zero)]
    if value.ndim or not value._storage.is_scalar:
        is_given = not (value.ndim or value._storage.position is None or facts.is_compiled)
        return [zero, zero[()]] if is_given else [zero]
    return [zero[()]]


def answer(test: Callable[..., Result], value: Array, *rest: object) -> Result:
    first, *others = (test(each, *rest) for each in _models(value))
    return test(plain(value), *rest) if any(each != first for each in others) else first


spelled("", "._class")(functools.partial(answer, type))


def _attribute(value: Array, name: str, *default: object) -> Result:
    return default[0] if default and not answer(hasattr, value, name) else getattr(value, name)


def stand_in(function: Any) -> Callable[..., Result] | None:
    is_tensor = getattr(sys.modules.get("torch"), "is_tensor", isinstance)
    is_masked = getattr(sys.modules.get("numpy.ma"), "isMaskedArray", isinstance)
    tests = isinstance, hasattr, np.isscalar, np.iterable, is_tensor, is_masked
    if any(function is each for each in tests):
        return functools.partial(answer, function)
    return _attribute if function is getattr else None
