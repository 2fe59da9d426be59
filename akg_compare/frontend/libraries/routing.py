"""Finds the library that would run a step, and the library of what the step gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from akg_compare.errors import TraceError
from akg_compare.frontend.annotated.steps import as_annotated
from akg_compare.frontend.annotated.value import SIZES, AnnotatedArray, TracedStep, leaves
from akg_compare.frontend.libraries import like_cupy, like_jax, like_numpy, like_torch
from akg_compare.frontend.libraries.rules import items_of
from akg_compare.frontend.spellings.common import dtype_of
from akg_compare.frontend.spellings.numbers import Either, either
from akg_compare.frontend.table import SPELLINGS, spelled, words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    Number,
    Operand,
    Traced,
    contents,
    fresh,
    is_python,
    library_of,
    plain,
    run,
    traced_in,
)
from akg_compare.interop.columns.libraries import label_of
from akg_compare.ir.conversions import NARROW_FLOATS
from akg_compare.ir.nodes import in_order
from akg_compare.ir.operators import OPERATORS, SYNTAX_ONLY

# The functions of NumPy's that delegate to an array's own method or indexing.
_DELEGATED = {
    "torch": words("""argmax argmin around clip cumprod cumsum diagonal imag real repeat reshape
        round squeeze swapaxes take transpose"""),
    "jax": words("""all amax amin any argmax argmin around cumprod cumsum flip imag max mean min
        moveaxis nonzero prod real repeat reshape round searchsorted squeeze std sum swapaxes
        transpose var"""),
}
_WRITING = words(
    "_augmented _set_item fill copyto put putmask place put_along_axis fill_diagonal _at"
)
# These return a new object even when the view is the whole array, unchanged.
_NEW_VIEWS = words("_item transpose swapaxes moveaxis view")
_OWNERS = {"torch": "torch", "jnp": "jax"}


def _like_dask(step: TracedStep) -> object:
    """Dask has NumPy's rules, but no views and no in-place operators."""
    if step.op == "_augmented":
        return TracedStep.of("._operator", step.given, {}).run()
    result = step.run()
    return fresh(result._node) if type(result) is Traced and result._path else result


def _foreign(step: TracedStep) -> object:
    """Nothing is known of the operators of `np.matrix`, or of another library's arrays."""
    if step.op in SIZES or step.op == "_attribute":
        return step.run()
    raise TraceError(
        f"an operand's class has its own rules for {step.op.strip('_')}, which are not traced; "
        "write np.asarray(x) for NumPy's"
    )


_RULES: dict[str, Callable[[TracedStep], object]] = {
    "foreign": _foreign,
    "torch": like_torch.apply,
    "jax": like_jax.apply,
    "cupy": like_cupy.apply,
    "dask": _like_dask,
}


@spelled("", "._step")
def _step(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Apply a row of the table that the user's own code has reached."""
    step = TracedStep.of(name, arguments, keywords)
    operands = [n for each in step.given for n in _items(each)]
    for choice in (each for each in operands if isinstance(each, Either)):
        return _on_either(step, choice, operands)
    traced = (each for each in operands if isinstance(each, Traced))
    is_numpys = name != "._apply" and not all(map(is_python, traced))
    traps = like_numpy.traps() if is_numpys else ()
    old = {*in_order(contents(operands))} if traps else ()
    is_labelled = any(each._label for each in traced_in([arguments, keywords], 3))
    if is_labelled or any(map(label_of, operands)):
        result = SPELLINGS["._labelled"].rule(name, arguments, keywords)
    else:
        result = apply(name, arguments, keywords)
    if trace().has_real_sizes and (step.op in SIZES or step.op in ("_attribute", "numel")):
        result = _with_real_sizes(result)
    own = library_of(result).name if traps else ""
    if traps and not (own == "cupy" or (own in ("torch", "jax") and name[:3] != "np.")):
        new = (node for node in in_order(contents([result, operands])) if node not in old)
        if kind := next((n for node in new for n in like_numpy.signals(node) if n in traps), None):
            raise TraceError(
                f"np.errstate has {kind}={dict(np.geterr())[kind]!r}, which no kernel can do; "
                "set it to 'ignore' around this step, and test the result with np.isfinite"
            )
    return result


def _with_real_sizes(value: object) -> object:
    if isinstance(value, tuple):
        return type(value)(map(_with_real_sizes, value))
    return plain(value) if isinstance(value, Number) and value._has_value else value


def _on_either(step: TracedStep, choice: Either, operands: Sequence[object]) -> object:
    """Apply a step to each of two scalars, unless the array beside them takes both alike."""

    def given(value: Operand) -> Any:
        return step.each(lambda each: value if each is choice else each).run(_step)

    arrays = [n for n in operands if type(n) is Traced and not is_python(n) and n.ndim]
    if step.op == "_set_item" and operands[-1] is choice and arrays and arrays[0] is operands[0]:
        return given(choice._as(dtype_of(arrays[0])))
    dtype, types = choice._dtype, {*map(dtype_of, arrays)}
    is_promoted = step.op in (*OPERATORS, *SYNTAX_ONLY, "_augmented")
    is_absorbed = dtype not in NARROW_FLOATS and dtype in types and types <= {dtype, "bool"}
    if is_promoted and choice._is_scalar and is_absorbed:
        return given(choice._as(dtype))
    if step.op == "_augmented" and step.given[1] is choice and choice._is_scalar:
        return TracedStep.of("._operator", step.given, {}).run(_step)
    if step.op in _WRITING or step.op.endswith("_") or step.option("out") is not None:
        choice._refuse()
    found = [*map(given, choice._choices)]
    if step.op == "_attribute" and callable(found[0]) and not isinstance(found[0], np.dtype):
        return lambda *a, **k: either(choice._mask_of_first, *(n(*a, **k) for n in found))
    return either(choice._mask_of_first, *found)


@spelled("", "._in_library")
def apply(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    step = TracedStep.of(name, arguments, keywords)
    operands = [n for each in step.given for n in _items(each)]
    names = [library_of(each).name for each in operands]
    library = trace().library or _OWNERS.get(name.partition(".")[0])
    library = library or next((n for n in names if n in _RULES), "")
    if not library or any(isinstance(as_annotated(each), AnnotatedArray) for each in operands):
        result = run(name, arguments, keywords)
    else:
        has_rules, gives_own = _roles(step, library, names)
        result = _RULES[library](step) if has_rules else step.run()
        result = _marked(result, library if gives_own else "", operands)
    if step.op in _NEW_VIEWS and type(result) is Traced and result is step.given[0]:
        return _marked(Traced(result._storage, result._path), result._library, ())
    return result


def _items(value: object) -> list[object]:
    value = items_of(value)
    return [*value] if isinstance(value, list | tuple) and len(value) < 256 else [*leaves(value)]


def _roles(step: TracedStep, library: str, names: Sequence[str]) -> tuple[bool, bool]:
    """Say whether a library's rules hold for a step on its arrays, and whether it gives one."""
    if library == "foreign":
        return step.name not in ("._apply", "np.array", "np.asarray"), False
    if library == "cupy":
        # NumPy delegates all of its other functions to CuPy's.
        is_own = bool(trace().library) or step.name not in ("np.array", "np.asarray")
        return is_own and step.name != "._apply", is_own
    if step.name in ("._apply", "._ufunc_method"):
        return False, step.name == "._apply" or library == "dask"
    if step.name.startswith("np."):
        own = step.name[3:]
        if library == "dask":
            return (own not in ("array", "asarray"),) * 2
        is_delegated = own in _DELEGATED[library] and names[0] == library
        if library == "jax":
            return is_delegated, is_delegated
        return False, is_delegated or isinstance(getattr(np, own, None), np.ufunc)
    if step.name.startswith((".", "tensor.")) and step.name != "._operator":
        # A method is its receiver's.
        return (names[step.op == "_augmented"] == library,) * 2
    return True, True


def _marked(result: object, library: str, operands: Sequence[object]) -> object:
    for each in result if isinstance(result, tuple | list) else ():
        _marked(each, library, ())
    if type(result) is not Traced or is_python(result) or result._library == library:
        return result
    if any(result is each for each in operands):
        result = Traced(result._storage, result._path)
    result._library = library or ("numpy" if result._node.rank else "")
    return result
