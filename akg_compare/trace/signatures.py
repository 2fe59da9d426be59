"""Traces an operator or a fused function on specs, which `infer`, `compile` and `tune` share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from akg_compare.dtypes import WEAK_TYPES
from akg_compare.errors import DTypeError, TraceError
from akg_compare.ir.operands import kind_of
from akg_compare.ir.program import Program
from akg_compare.shapes.spec import Spec
from akg_compare.trace.fusion import specialise
from akg_compare.trace.tracing import NeedsValue


class Call(NamedTuple):
    """A traced function, and its inputs as given: specs, or samples of Python scalars."""

    program: Program
    is_tuple: bool
    inputs: tuple[Any, ...]

    @property
    def ports(self) -> list[Spec | str]:
        """The inputs, with each scalar replaced by its type."""
        return [each if isinstance(each, Spec) else WEAK_TYPES[type(each)] for each in self.inputs]


def trace(function: Callable[..., Any], specs: Sequence[Any], keywords: dict[str, Any]) -> Call:
    """Trace a call. A keyword is an input if it is a spec, and is fixed otherwise."""
    if not callable(function):
        cause = f"function is a {type(function).__name__}"
        raise DTypeError(f"{cause}; pass an operator such as ac.less, or a fused function")
    if getattr(function, "__module__", None) == "akg_compare.diffing.measure":
        raise DTypeError("diff can be tuned, but not compiled or inferred; call it on the tensors")
    named = {key: value for key, value in keywords.items() if isinstance(value, Spec)}
    fixed = {key: value for key, value in keywords.items() if key not in named}
    inputs = (*specs, *named.values())
    for position, each in enumerate(specs, 1):
        if not isinstance(each, Spec) and type(each) not in WEAK_TYPES:
            fix = "describe an array with ac.Spec(shape, dtype), and give options by keyword"
            raise DTypeError(f"spec {position} is a {type(each).__name__}; {fix}")
    try:
        inspect.signature(function).bind(*specs, **keywords)
    except TypeError as error:
        raise DTypeError(f"the specs do not fit {name_of(function)}: {error}") from None
    try:
        results, runner = specialise(function, tuple(map(kind_of, inputs)), tuple(named), fixed)
    except NeedsValue as need:
        cause = f"spec {need.position + 1} is used as an option"
        raise TraceError(f"{cause}; give it by keyword") from None
    if results.captured:
        cause = f"{name_of(function)} uses an array that is not among the specs"
        raise TraceError(f"{cause}; make it an argument")
    return Call(runner.program, runner.is_tuple, inputs)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
