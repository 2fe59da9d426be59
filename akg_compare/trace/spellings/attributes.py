"""Finds a traced value's attribute, in the spelling of the operands' library."""

import functools
import math
import sys
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.trace.spellings.common import dtype_of, shape_of
from akg_compare.trace.table import SPELLINGS, spelled
from akg_compare.trace.tracing import trace
from akg_compare.trace.values import MissingAttributeError, Traced, array, call, refusal_of, run

# NumPy and torch both have these, and mean different things by the same words.
_COLLIDING = ("transpose", "nonzero", "size", "view", "repeat", "std", "var", "max", "min")
_TORCH_KEYWORDS = {"dim", "keepdim", "unbiased", "as_tuple", "dim0", "dim1", "start_dim", "end_dim"}


@spelled("", "._attribute")
def _attribute(x: Traced, name: str) -> Any:
    ours, torchs, is_users = f".{name}", f"tensor.{name}", trace().depth == 1
    if ours not in SPELLINGS and torchs not in SPELLINGS:
        raise MissingAttributeError(refusal_of(ours))
    if hasattr(x, "_items"):
        x = array(x)
    if is_users and name == "size" and _uses_torch(name, (), {}):
        return functools.partial(x._call, torchs, x)
    if is_users and name == "dtype" and trace().facts.has_only("torch"):
        own, torch = _TensorDType(dtype_of(x)), sys.modules["torch"]
        is_named = any(vars(torch).get(each) is own.torch for each in trace().identities)
        return own.torch if is_named else own
    if is_users and name == "shape" and trace().facts.has_only("torch"):
        return TensorShape(shape_of(x))
    if (SPELLINGS.get(ours) or SPELLINGS[torchs]).is_property:
        return run(ours if ours in SPELLINGS else torchs, (x,), {})

    def method(*arguments: Any, **keywords: Any) -> Any:
        is_torchs = is_users and torchs in SPELLINGS and _uses_torch(name, arguments, keywords)
        own = torchs if is_torchs or ours not in SPELLINGS else ours
        return call(x._trace, own, (x, *arguments), keywords)

    return method


def _uses_torch(name: str, arguments: Any, keywords: Any) -> bool:
    facts = trace().facts
    if not _TORCH_KEYWORDS.isdisjoint(keywords):
        return True
    if "torch" not in facts.libraries or {"axis", "keepdims", "ddof"} & {*keywords}:
        return False
    if (
        not facts.has_only("torch")
        and name in _COLLIDING
        and (arguments or name not in ("max", "min"))
    ):
        raise TraceError(
            f".{name} means one thing in NumPy and another in torch, and the call has arrays of "
            f"both; write np.{name} or torch.{name}, or pass one kind"
        )
    return facts.has_only("torch")


class TensorShape(tuple[Any, ...]):
    """Stands for `torch.Size`, which takes only integers."""

    _make = tuple

    def numel(self) -> Any:
        return math.prod(self)


class _TensorDType:
    """The dtype of a traced torch tensor. It stands for NumPy's and for torch's."""

    def __init__(self, name: str) -> None:
        self.dtype, self.torch = dtypes.to_numpy(name), getattr(sys.modules["torch"], name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype if hasattr(np.dtype, name) else self.torch, name)

    def __eq__(self, other: object) -> bool:
        return other is self.torch or (not str(other).startswith("torch.") and self.dtype == other)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return str(self.dtype)


def in_torch(value: Any) -> Any:
    """Return what a function of torch's own takes for a value."""
    return value.torch if isinstance(value, _TensorDType) else value


spelled("Sizes and types", ".dtype", True)(lambda x: dtypes.to_numpy(dtype_of(x)))


@spelled("Sizes and types", ".device", True)
def _device(_: Traced) -> Any:
    facts = trace().facts
    return sys.modules["torch"].device(facts.device) if "torch" in facts.libraries else "cpu"
