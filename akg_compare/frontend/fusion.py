"""`fuse`: a Python function of operators as one kernel."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

from akg_compare import stored
from akg_compare.errors import DTypeError, OptionError
from akg_compare.forks import no_fork
from akg_compare.frontend.libraries.like_numpy import ERROR_STATE, traps
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.running import CallForm
from akg_compare.frontend.stepwise.routing import Route, Router, Way
from akg_compare.frontend.tracing import (
    UserFunction,
)
from akg_compare.frontend.whole import Version

if TYPE_CHECKING:
    from akg_compare.frontend.explaining import Explanation

_error_state = ERROR_STATE.get
_call_form = functools.lru_cache(maxsize=1024)(CallForm)
_UNSET = object()


@overload
def fuse(function: UserFunction, *, strict: bool = False) -> Fused: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[UserFunction], Fused]: ...
def fuse(function: Any = _UNSET, *, strict: bool = False) -> Any:
    """Turn a function of NumPy or torch code, or of operators, into kernels with no temporaries.

    Returns a `Fused`, which is called as `function` is, and takes `out=` when it returns one array.
    Any function runs. A pure one is traced once for each combination of dtypes and ranks. In any
    other, the steps between its branches, its effects and the calls that have no kernel are fused.
    With `strict=True` such a branch or call raises `TraceError`, which names its line.

    >>> @ac.fuse
    ... def rises(x, step):
    ...     return np.count_nonzero(x[1:] - x[:-1] > step)
    >>> int(rises(np.float32([0, 2, 2.5, 9]), step=1.0))
    2
    """
    if not isinstance(strict, bool):
        raise OptionError(f"strict is {strict!r}; give True or False")
    if function is _UNSET:
        return functools.partial(fuse, strict=strict)
    if isinstance(function, classmethod | staticmethod):
        return type(function)(fuse(function.__func__, strict=strict))
    if not callable(function):
        raise DTypeError(f"fuse takes a function, not {type(function).__name__}; write @ac.fuse")
    if isinstance(function, Fused):
        return Fused(function._function, True) if strict and not function._is_strict else function
    return Fused(function, strict)


class Fused:
    """The result of `fuse`. Call it as the function that it wraps."""

    def __init__(self, function: UserFunction, strict: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._alias, self._is_strict = function, _Alias(function), strict
        self._current = (Version if strict else Router)(function)

    def __call__(self, /, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        version = self._current
        if not version.captures.are_unchanged():
            version = self._current = version.renewed()
        # No plan that C finds was made for an error state that raises.
        enter = version.sort_arguments if _error_state(None) and traps() else version.enter
        if not keywords:
            return enter(None, None, arguments)
        out = None if version.takes_out else keywords.pop("out", None)
        call = _call_form(tuple(keywords)) if keywords else None
        return enter(call, out, (*arguments, *keywords.values()))

    def explain(self, /, *arguments: PyTree, **keywords: PyTree) -> Explanation:
        """Say how a call would run: its passes over memory, its breaks, and why its Python runs.

        Arrays and containers that are passed stay as they are, but other effects happen once.

        >>> report = ac.fuse(lambda x: (x > 0).sum()).explain(np.ones(8))
        >>> report.route, len(report.kernels), report.breaks, report.retraces
        ('whole', 1, [], None)
        """
        with no_fork:
            from akg_compare.frontend import explaining
        stored.publish("akg_compare")
        out = None if self._current.takes_out else keywords.pop("out", None)
        route = self._route(arguments, keywords)
        return explaining.explain(self._current, route, arguments, keywords, out)

    def _route(self, arguments: Sequence[PyTree], keywords: dict[str, PyTree]) -> Route:
        if not self._current.captures.are_unchanged():
            self._current = self._current.renewed()
        if not isinstance(router := self._current, Router):
            return Route(Way.WHOLE)
        call = _call_form(tuple(keywords)) if keywords else None
        return router.route_of(call, (*arguments, *keywords.values()))

    def __get__(self, instance: object, owner: type | None = None) -> UserFunction:
        return _Bound(self._method, instance) if instance is not None and self._binds else self

    @functools.cached_property
    def _binds(self) -> bool:
        """Whether the function would be a method in a class, as a ufunc would not."""
        return hasattr(type(self._function), "__get__") and not inspect.ismethod(self._function)

    @functools.cached_property
    def _method(self) -> UserFunction:
        """`torch.compile` of a module asks for the file of its `forward`, as of a real function."""
        method = functools.wraps(self._function)(lambda *given, **named: self(*given, **named))
        vars(method)["explain"] = self.explain
        return method

    def __reduce__(self) -> tuple[object, ...]:
        found: Any = sys.modules.get(self._alias.get.__module__)
        for name in self._alias.get.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is None or found() is not self._function:
            return Fused, (self._function, self._is_strict)
        # As state, so that the function may refer to this object.
        return object.__new__, (Fused,), (found, True) if self._is_strict else found

    def __setstate__(self, state: Any) -> None:
        get_function, strict = state if isinstance(state, tuple) else (state, False)
        Fused.__init__(self, get_function(), strict)

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__name__', self._function)}>"


class _Bound:
    """A bound method whose `explain` is bound too, as no attribute of Python's own can be."""

    __slots__ = ("__func__", "__self__", "__weakref__")
    __class__ = types.MethodType  # type: ignore[assignment]
    __doc__ = property(lambda self: self.__func__.__doc__)

    def __init__(self, function: Any, instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        return self.__func__(self.__self__, *arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        found = getattr(self.__func__, name)
        return functools.partial(found, self.__self__) if name == "explain" else found

    def _plain(self) -> types.MethodType:
        return types.MethodType(self.__func__, self.__self__)

    def __eq__(self, other: object) -> bool:
        return other == self._plain()

    def __hash__(self) -> int:
        return hash(self._plain())

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce_ex__(self, _: object) -> Any:
        return self._plain().__reduce__()


class _Alias:
    """Lets pickle find a function whose own name now leads to its `Fused`.

    `get` is a function of the same module, so cloudpickle sends it by value when it should.
    """

    def __init__(self, function: UserFunction) -> None:
        self.get = lambda: function
        self.get.__module__ = getattr(function, "__module__", "")
        self.get.__qualname__ = f"{getattr(function, '__qualname__', '')}._alias.get"

    def __reduce__(self) -> tuple[object, ...]:
        # Protocols below 4 store the owner of `get` as well.
        path = self.get.__qualname__.removesuffix(".get")
        return pkgutil.resolve_name, (f"{self.get.__module__}:{path}",)
