"""Traces an operator or a fused function on specs, which `infer`, `compile` and `tune` share."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from akg_compare.dtypes import WEAK_TYPES
from akg_compare.errors import DTypeError, TraceError
from akg_compare.forks import no_fork
from akg_compare.frontend.facts import libraries_of
from akg_compare.frontend.tracing import Array, UserFunction
from akg_compare.frontend.whole import specialise
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import place_of, take, view_of
from akg_compare.interop.session import Session
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import Shape, symbols_in
from akg_compare.ir.shapes.spec import Spec


class Call(NamedTuple):
    """A traced function, and its inputs as given: specs, or samples of Python scalars."""

    program: Program
    is_tuple: bool
    inputs: tuple[Array, ...]
    # The arrays that stood for specs, by position.
    arrays: dict[int, Array]

    @property
    def strides(self) -> dict[int, Shape]:
        return {position: view_of(array).strides for position, array in self.arrays.items()}

    @property
    def ports(self) -> list[Spec | str]:
        """The inputs, with each scalar replaced by its type."""
        return [each if isinstance(each, Spec) else WEAK_TYPES[type(each)] for each in self.inputs]


def trace(function: UserFunction, specs: Sequence[Array], keywords: Mapping[str, object]) -> Call:
    """Trace a call. A keyword is an input if it is a spec or an array, and is fixed otherwise."""
    if not callable(function):
        cause = f"function is a {type(function).__name__}"
        raise DTypeError(f"{cause}; pass an operator such as ac.less, or a fused function")
    if hasattr(function, "trace_for_tuning"):
        cause = f"{name_of(function)} can be tuned, but not compiled or inferred"
        raise DTypeError(f"{cause}; call it on the tensors")
    named = {k: v for k, v in keywords.items() if _is_input(v)}
    fixed = {key: value for key, value in keywords.items() if key not in named}
    inputs, arrays = described([*specs, *named.values()])
    signature = signature_of(function)
    try:
        signature.bind(*specs, **keywords)
    except TypeError as error:
        raise DTypeError(f"the specs do not fit {name_of(function)}: {error}") from None
    facts = libraries_of([*specs, *named.values()])._replace(is_compiled=True, is_on_host=False)
    results, runner = specialise(function, inputs, tuple(named), fixed, facts)
    if results.captured:
        cause = f"{name_of(function)} uses an array that is not among the specs"
        raise TraceError(f"{cause}; make it an argument")
    return Call(runner.program, runner.is_tuple, inputs, arrays)


def signature_of(function: UserFunction) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        cause = f"{name_of(function)} is built in, and cannot be traced"
        raise DTypeError(f"{cause}; pass an operator such as ac.less, or a function") from None


def _is_input(keyword: Any) -> bool:
    """A NumPy scalar or a 0-d array, such as a tolerance, is fixed."""
    is_array = not isinstance(keyword, type) and len(getattr(keyword, "shape", ())) > 0
    return is_array or isinstance(keyword, Spec) or place_of(keyword) is Place.TE


def described(given: Sequence[Array]) -> tuple[tuple[Array, ...], dict[int, Array]]:
    """Return specs and scalars, with its spec for each array or placeholder; and the arrays."""
    inputs, arrays = list(given), {}
    if place_of(*given) is Place.TE:
        with no_fork:
            from akg_compare.te.user_specs import Placeholders
        own = Placeholders(symbols_in(each.shape for each in given if isinstance(each, Spec)))
        for position, each in enumerate(given):
            if place_of(each) is Place.TE:
                inputs[position] = own.spec(each, f"spec {position + 1}")
    for position, each in enumerate(inputs):
        if isinstance(each, Spec) or type(each) in WEAK_TYPES:
            continue
        name, place = f"spec {position + 1}", place_of(each)
        is_array = isinstance(each, list) or hasattr(each, "shape") or hasattr(each, "__dlpack__")
        if place > Place.GPU or not is_array:
            fix = "give an array, a te.placeholder or ac.Spec(shape, dtype), and options by keyword"
            raise DTypeError(f"{name} is a {type(each).__name__}; {fix}")
        read = Session([each], [name]).borrow if place is Place.GPU else take
        arrays[position] = read(each, name)
        dtype, shape, _ = view_of(arrays[position])
        inputs[position] = Spec(shape, dtype)
    return tuple(inputs), arrays


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
