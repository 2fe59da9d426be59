"""Finds a traced value's attribute, in the spelling of the operands' library."""

import functools
import math
import pkgutil
import sys
from collections.abc import Callable

from akg_compare import dtypes
from akg_compare.frontend.spellings.common import dtype_of, shape_of
from akg_compare.frontend.table import SPELLINGS, spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    MissingAttributeError,
    Traced,
    array,
    call,
    is_python,
    refusal_of,
    run,
)

# A method that both libraries have is torch's on a tensor, unless one of these says otherwise.
_TORCH_KEYWORDS = {"dim", "keepdim", "unbiased", "as_tuple", "dim0", "dim1", "start_dim", "end_dim"}
_NUMPY_KEYWORDS = {"ddof", "where", "initial", "order"}
_CLASSES = {"numpy": "numpy:ndarray", "torch": "torch:Tensor", "jax": "jax:Array"}
_CLASSES["cupy"] = "cupy:ndarray"


def _class_of(x: Traced) -> str | None:
    """Return the class of the plain array that a value stands for."""
    is_plain = type(x) is Traced and not (x._label or is_python(x))
    return _CLASSES.get(x._library or "numpy") if is_plain else None


@spelled("", "._attribute")
def _attribute(x: Traced, name: str) -> object:
    ours, torchs, is_users = f".{name}", f"tensor.{name}", trace().depth == 1
    if is_users and trace().probes:
        # A function that tries an attribute must find just those that the real value has.
        is_numpys = x._library or not trace().facts.is_compiled
        if is_numpys and (kind := _class_of(x)) and not hasattr(pkgutil.resolve_name(kind), name):
            raise AttributeError(f"{kind.replace(':', '.')} has no attribute {name!r}")
    if ours not in SPELLINGS and torchs not in SPELLINGS:
        raise MissingAttributeError(refusal_of(ours))
    if hasattr(x, "_items"):
        x = array(x)
    is_tensor = is_users and x._library == "torch"
    if is_tensor and name == "size":
        return functools.partial(x._call, torchs, x)
    if is_tensor and name == "dtype":
        return getattr(sys.modules["torch"], dtype_of(x))
    if is_tensor and name == "shape":
        return TensorShape(shape_of(x))
    if (SPELLINGS.get(ours) or SPELLINGS[torchs]).is_property:
        return run(ours if ours in SPELLINGS else torchs, (x,), {})

    def method(*arguments: object, **keywords: object) -> object:
        is_torchs = not _TORCH_KEYWORDS.isdisjoint(keywords) or (
            is_tensor and _NUMPY_KEYWORDS.isdisjoint(keywords)
        )
        if ours in SPELLINGS and not (is_torchs and torchs in SPELLINGS):
            return call(x._trace, ours, (x, *arguments), keywords)
        return call(x._trace, torchs, (x, *arguments), without_aliases(keywords))

    return method


@spelled("", "._namespace")
def _namespace(x: Traced) -> Callable[..., object]:
    """Return `__array_namespace__`, if the real array has it."""
    library, kind = x._library or "numpy", _class_of(x)
    is_found = kind and hasattr(pkgutil.resolve_name(kind), "__array_namespace__")
    if library != "jax" and not is_found:
        raise AttributeError("this array has no attribute '__array_namespace__'")
    module, own = sys.modules["jax.numpy" if library == "jax" else library], trace()
    return lambda api_version=None: own.inner(module)


def without_aliases(keywords: dict[str, object]) -> dict[str, object]:
    """torch also takes NumPy's words for these."""
    aliases = {"axis": "dim", "keepdims": "keepdim"}
    return {aliases.get(key, key): value for key, value in keywords.items()}


class TensorShape(tuple[int | Traced, ...]):
    """Stands for `torch.Size`, which takes only integers."""

    _make = tuple

    def numel(self) -> int | Traced:
        return math.prod(self)


spelled("Sizes and types", ".dtype", True)(lambda x: dtypes.to_numpy(dtype_of(x)))


@spelled("Sizes and types", ".device", True)
def _device(_: Traced) -> object:
    facts = trace().facts
    has_tensors = any(each.name == "torch" for each in facts.libraries)
    return sys.modules["torch"].device(facts.device) if has_tensors else "cpu"
