"""Finds all that a function can reach outside its operands, by the names in its code."""

import collections
import enum
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from akg_compare.frontend import bytecode
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.table import is_cupys, words
from akg_compare.interop import kinds

CONTAINERS = (dict, list, set, collections.deque, bytearray)
# The functions of these packages have no side effects, except those named in `_EFFECTS`.
_QUIET = words("""akg_compare astropy builtins collections contextlib cupy dataclasses datetime dask
    enum fractions functools itertools jax jaxlib math ml_dtypes numbers numpy operator pandas pint
    polars pyarrow scipy torch types typing xarray""")
_EFFECTS = words("""print input open next exec eval breakpoint random seed manual_seed rand randn
    randint randperm rand_like randn_like bernoulli normal multinomial dropout save savez savetxt
    Generator RandomState Optimizer LRScheduler Distribution Dropout RawKernel ElementwiseKernel
    ReductionKernel""")
_RANDOM_METHODS = words("uniform_ normal_ bernoulli_ random_ rvs")
# Python, or torch, calls these with no name in the code.
_CALLED = words("""__call__ __getattr__ __setattr__ __getitem__ __setitem__ __enter__ __exit__
    __iter__ __next__ __iadd__ forward""")
_MAKING = words("__new__ __init__ __post_init__")
# The items of a longer container are not followed, nor any value past so many.
MOST_ITEMS, _MOST_VALUES = 256, 2000
_SCALARS = {type(None), bool, int, float, complex, str, bytes}


class Reach:
    """A function, its helpers and methods, and the values that those name."""

    def __init__(self, function: object, arguments: Iterable[object] = ()) -> None:
        self.names, self.identities, self.traits = set[str](), set[str](), set[str]()
        self.values: dict[int, object] = {}
        # Those that a function names as a global or a closure variable.
        self.variables: list[object] = []
        self.has_cupy = False
        # The name of something whose effects could not be undone, such as `print`.
        self.effect = ""
        pending, holders = [function, *arguments], list[object]()
        while pending:
            for value in pending:
                self.has_cupy |= is_cupys(value)
                if self._is_new(value):
                    self.values[id(value)] = value
                    pending += self._held_by(value, holders)
            # A method that was found last may name more of an object that was found first.
            attributes = [each for holder in holders for each in self._attributes(holder)]
            self.has_cupy |= any(map(is_cupys, attributes))
            pending = [*filter(self._is_new, attributes)]
        self.effect = self.effect or min(self.names & _RANDOM_METHODS, default="")

    @functools.cached_property
    def arrays(self) -> list[object]:
        return [*filter(is_array, self.values.values())]

    def _is_new(self, value: Any) -> bool:
        if type(value) in _SCALARS or id(value) in self.values or len(self.values) >= _MOST_VALUES:
            return False
        return type(value) is tuple or not is_constant(value)

    def _held_by(self, value: Any, holders: list[object]) -> Iterable[object]:
        if bytecode.is_users(value):
            holders.append(value)
            return self._read_by(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property | staticmethod | classmethod):
            return [getattr(value, name, None) for name in ("fget", "fset", "__func__")]
        if is_array(value) or isinstance(value, enum.Enum):
            return ()
        holders.append(value)
        if isinstance(value, (*CONTAINERS, tuple)):
            items = value.values() if isinstance(value, dict) else value
            return [*items] if len(value) <= MOST_ITEMS else ()
        self.effect = self.effect or _effect_of(value)
        # Such as the list of a captured `log.append`, or the function that `fuse` wraps.
        return [
            getattr(value, "__dict__", {}).get("__wrapped__"),
            value.__self__ if inspect.isbuiltin(value) else None,
        ]

    def _read_by(self, function: Any) -> list[object]:
        steps, identities, traits = bytecode.read(function.__code__)
        self.names |= {name for _, name in steps}
        self.identities |= identities
        self.traits |= traits
        imports = (name for step, name in steps if step == "IMPORT_NAME")
        effects = (name for name in imports if name.partition(".")[0] not in _QUIET)
        self.effect = self.effect or min(effects, default="")
        scope = collections.ChainMap(function.__globals__, function.__builtins__)
        found = [scope.get(name) for step, name in steps if step == "LOAD_GLOBAL"]
        found += (
            cell.cell_contents for cell in function.__closure__ or () if bytecode.is_set(cell)
        )
        self.variables += found
        return [*found, function.__defaults__, function.__kwdefaults__]

    def _attributes(self, holder: Any) -> Iterator[object]:
        if isinstance(holder, ModuleType):
            # NumPy imports this one when it is first named.
            yield np.random if holder is np and "random" in self.names else None
            is_library = bytecode.package_of(holder) in _QUIET
            found = map(vars(holder).get, self.names)
            yield from (each for each in found if not (is_library and bytecode.is_users(each)))
            return
        kind = holder if isinstance(holder, type) else type(holder)
        own = getattr(holder, "__dict__", {})
        # A torch module keeps these in dicts of their own.
        for store in (own, *(own[n] for n in ("_parameters", "_buffers", "_modules") if n in own)):
            yield from map(store.get, self.names)
        if bytecode.package_of(kind) == "torch":
            yield from map(own.get, ("_modules", "_forward_hooks", "_forward_pre_hooks"))
        for base in (n for n in kind.__mro__ if bytecode.package_of(n) not in bytecode.LIBRARIES):
            for name, found in vars(base).items():
                is_called = name in _CALLED or (holder is kind and name in _MAKING)
                if name in self.names or is_called:
                    is_slot = isinstance(found, MemberDescriptorType) and holder is not kind
                    yield getattr(holder, name, None) if is_slot else found


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or kinds.TORCH.recognises(value)


def _effect_of(value: Any) -> str:
    """Name a library's module, function or object, unless all that it changes can be put back."""
    is_named = inspect.isroutine(value) or isinstance(value, ModuleType | type)
    name = getattr(value, "__name__", "") if is_named else type(value).__name__
    module = getattr(value, "__module__", None) if inspect.isroutine(value) else None
    package = module.partition(".")[0] if module else bytecode.package_of(value)
    bases = (value if isinstance(value, type) else type(value)).__mro__
    names = {name.rpartition(".")[2], *(base.__name__ for base in bases)}
    if names & _EFFECTS or (hasattr(type(value), "__next__") and not is_named):
        return name
    # The user's own classes and modules are followed, as far as they are Python.
    is_python = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    is_followed = package not in bytecode.LIBRARIES and is_python
    return "" if package.lstrip("_") in _QUIET or is_followed else name
