"""Finds the library that would run a step, and the library of what the step gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from akg_compare.trace.libraries import like_jax, like_torch
from akg_compare.trace.rich.value import Rich, Step, leaves
from akg_compare.trace.table import spelled, words
from akg_compare.trace.values import Traced, fresh, is_python, library_of, run

# The functions of NumPy's that hand an array to its own method, or to its own indexing.
_HANDED_ON = {
    "torch": words("""argmax argmin around clip cumprod cumsum diagonal imag real repeat reshape
        round squeeze swapaxes take transpose"""),
    "jax": words("""all amax amin any argmax argmin around cumprod cumsum flip imag max mean min
        moveaxis nonzero prod real repeat reshape round searchsorted squeeze std sum swapaxes
        transpose var"""),
}
_OWNERS = {"torch": "torch", "jnp": "jax"}


def _like_dask(step: Step) -> Any:
    """Dask has NumPy's rules, but no views and no in-place operators."""
    if step.op == "_augmented":
        return Step.of("._operator", step.given, {}).run()
    result = step.run()
    return fresh(result._node) if type(result) is Traced and result._path else result


_RULES: dict[str, Callable[[Step], Any]] = {
    "torch": like_torch.apply,
    "jax": like_jax.apply,
    "dask": _like_dask,
}


@spelled("", "._in_library")
def apply(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Apply a row of the table that the user's own code has reached."""
    step = Step.of(name, arguments, keywords)
    operands = [n for each in step.given for n in _items(each)]
    names = [library_of(each).name for each in operands]
    library = _OWNERS.get(name.partition(".")[0]) or next((n for n in names if n in _RULES), "")
    if not library or any(isinstance(each, Rich) for each in operands):
        return run(name, arguments, keywords)
    has_rules, gives_own = _roles(step, library, names)
    result = _RULES[library](step) if has_rules else step.run()
    return _marked(result, library if gives_own else "", operands)


def _items(value: Any) -> list[Any]:
    value = getattr(value, "_items", value) if isinstance(value, Traced) else value
    return [*value] if isinstance(value, list | tuple) and len(value) < 256 else [*leaves(value)]


def _roles(step: Step, library: str, names: Sequence[str]) -> tuple[bool, bool]:
    """Say whether a library's rules hold for a step on its arrays, and whether it gives one."""
    if step.name in ("._apply", "._ufunc_method"):
        return False, step.name == "._apply" or library == "dask"
    if step.name.startswith("np."):
        own = step.name[3:]
        if library == "dask":
            return (own not in ("array", "asarray"),) * 2
        is_handed_on = own in _HANDED_ON[library] and names[0] == library
        if library == "jax":
            return is_handed_on, is_handed_on
        return False, is_handed_on or isinstance(getattr(np, own, None), np.ufunc)
    if step.name.startswith((".", "tensor.")) and step.name not in ("._operator", "._extreme"):
        # A method is its receiver's.
        return (names[step.op == "_augmented"] == library,) * 2
    return True, True


def _marked(result: Any, library: str, operands: Sequence[Any]) -> Any:
    for each in result if isinstance(result, tuple | list) else ():
        _marked(each, library, ())
    if type(result) is not Traced or is_python(result) or result._library == library:
        return result
    if any(result is each for each in operands):
        result = Traced(result._storage, result._path)
    result._library = library or ("numpy" if result._node.rank else "")
    return result
