"""`fuse`: a Python function of operators as one kernel."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.dispatch.function import Function, Results, Specialised
from akg_compare.dtypes import WEAK_TYPES
from akg_compare.errors import DTypeError, TraceError
from akg_compare.interop.te_tensors import TE
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import Kind
from akg_compare.ir.program import finish
from akg_compare.runtime import _native
from akg_compare.shapes.dims import Dim
from akg_compare.trace.captures import Captures, contents, is_constant
from akg_compare.trace.tracing import NeedsValue, Trace, Traced, current_trace

MAX_OPERANDS = 256
MAX_RESULTS = 256

_ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__")
_RESULTS = (Traced, np.ndarray, np.generic)


def fuse(function: Callable[..., Any]) -> Fused:
    """Turn a function of operators into one pass over its operands, with no temporaries.

    It is traced once for each combination of dtypes and ranks. Sizes and Python scalars are
    run-time values. It may return a tuple, and takes `out=` when it returns one array.

    >>> @ac.fuse
    ... def in_range(x, low, high):
    ...     return ac.count((x >= low) & (x < high))
    >>> int(in_range(np.float32([0.07, 0.5, 1.0]), 0.07, high=1.0))
    2
    """
    if not callable(function):
        raise DTypeError(f"fuse takes a function, not {type(function).__name__}; write @ac.fuse")
    return function if isinstance(function, Fused) else Fused(function)


def specialise(
    function: Callable[..., Any],
    kinds: tuple[Kind, ...],
    keywords: tuple[str, ...],
    options: dict[str, Any],
) -> Specialised:
    """Trace any function of operators. The last operands go by `keywords`; `options` are fixed."""
    call = _SingleCall((*keywords, *options), tuple(enumerate(options.values(), len(kinds))))
    return _Version(fuse(function)).traced(call, kinds)


class Fused:
    """The result of `fuse`. Call it as the function that it wraps."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._alias = function, _Alias(function)
        # The arguments that turned out to be options, such as an axis.
        self._options: set[str] = set()
        self._current = _Version(self)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        version = self._current
        if not version.captures.are_unchanged():
            version.close()
            version = self._current = _Version(self, Captures(self._function))
        if not keywords:
            return version.enter(None, None, arguments)
        out = None if "out" in version.parameters else keywords.pop("out", None)
        call = _Call(tuple(keywords)) if keywords else None
        return version.enter(call, out, (*arguments, *keywords.values()))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        found: Any = sys.modules.get(self._alias.get.__module__)
        for name in self._alias.get.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is None or found() is not self._function:
            return Fused, (self._function,)
        # As state, so that the function may refer to this object.
        return object.__new__, (Fused,), found

    def __setstate__(self, get_function: Callable[[], Any]) -> None:
        Fused.__init__(self, get_function())

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__name__', self._function)}>"


class _Alias:
    """Lets pickle find a function whose own name now leads to its `Fused`.

    `get` is a function of the same module, so cloudpickle sends it by value when it should.
    """

    def __init__(self, function: Any) -> None:
        self.get = lambda: function
        self.get.__module__ = getattr(function, "__module__", "")
        self.get.__qualname__ = f"{getattr(function, '__qualname__', '')}._alias.get"

    def __reduce__(self) -> tuple[Any, ...]:
        # Protocols below 4 store the owner of `get` as well.
        path = self.get.__qualname__.removesuffix(".get")
        return pkgutil.resolve_name, (f"{self.get.__module__}:{path}",)


class _Call(NamedTuple):
    """How a call was written: its keywords, and the arguments that are fixed, by position."""

    keywords: tuple[str, ...]
    fixed: tuple[tuple[int, Any], ...] = ()
    # Tells apart values that compare equal, such as 1 and True.
    text: str = ""


class _SingleCall(_Call):
    """A call that fixes objects which nothing watches, and so shares its trace with no other."""

    __hash__ = object.__hash__


class _Version(Function):
    """A fused function for as long as the values that it captures stay the same."""

    def __init__(self, fused: Fused, captures: Captures | None = None) -> None:
        super().__init__()
        self._fused, self.captures = fused, captures or Captures()
        self.parameters = inspect.signature(fused._function).parameters
        self.enter = _native.dispatcher((self.table, self._sort_arguments, True), True)

    def close(self) -> None:
        """Let go of large arrays now: the version itself waits for the garbage collector."""
        self.traces.clear()
        self.table.clear()

    def names(self, options: Any, count: int) -> Sequence[str]:
        call = options or _Call(())
        fixed = dict(call.fixed)
        names = self._all_names(call.keywords, count + len(fixed))
        return [name for position, name in enumerate(names) if position not in fixed]

    def trace(self, options: Any, operands: list[Node]) -> Results:
        run = functools.partial(self._run, options or _Call(()), operands)
        results = run(self._fused._function)
        self.captures.confirm(lambda copy: _summary(run(copy)) == _summary(results))
        return results

    def _run(self, call: _Call, operands: list[Node], function: Callable[..., Any]) -> Results:
        trace = Trace(operands)
        arguments: list[Any] = [Traced(node, trace) for node in operands]
        for position, value in call.fixed:
            arguments.insert(position, value)
        token = current_trace.set(trace)
        try:
            returned = _invoke(function, call.keywords, arguments)
        finally:
            current_trace.reset(token)
        results = returned if isinstance(returned, tuple) else (returned,)
        are_values = (isinstance(each, _RESULTS) or type(each) in WEAK_TYPES for each in results)
        if not 0 < len(results) <= MAX_RESULTS or not all(are_values):
            fix = (
                f"return a value or a flat tuple of 1 to {MAX_RESULTS} values, with no inner tuple"
            )
            raise TraceError(f"{self._fused!r} returned a {type(returned).__name__}; {fix}")
        nodes = [trace.lift(each, "a result") for each in results]
        named = getattr(returned, "_make", None) if isinstance(returned, tuple) else None
        return Results(nodes, isinstance(returned, tuple), trace.captured, named)

    def _all_names(self, keywords: Sequence[str], count: int) -> list[str]:
        parameters = self.parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "extra")
        names += (f"{rest}[{index}]" for index in range(count))
        return [*names[: count - len(keywords)], *keywords]

    def _sort_arguments(self, call: _Call | None, out: Any, arguments: tuple[Any, ...]) -> Any:
        """Part the operands from the arguments that are fixed at trace time, and run."""
        keywords = call.keywords if call else ()
        if current_trace.get() or any(isinstance(each, Traced) for each in arguments):
            if out is not None:
                raise DTypeError("out= cannot be used inside a fused function; pass it to the call")
            return _invoke(self._fused._function, keywords, arguments)
        if len(arguments) > MAX_OPERANDS:
            raise TraceError(f"a fused function takes up to {MAX_OPERANDS} arguments; stack some")
        names = self._all_names(keywords, len(arguments))
        free = (at for at, name in enumerate(names) if name not in self._fused._options)
        by_position = {at: arguments[at] for at in free if _is_operand(arguments[at])}
        fixed = tuple((at, value) for at, value in enumerate(arguments) if at not in by_position)
        positions, operands = list(by_position), tuple(by_position.values())
        try:
            if not fixed:
                return self.route(call, out, operands)
            if is_constant(fixed):
                return self.call(_Call(keywords, fixed, repr(fixed)), out, *operands)
            with contextlib.closing(_Version(self._fused)) as single:
                return single.call(_SingleCall(keywords, fixed), out, *operands)
        except NeedsValue as need:
            self._fused._options.add(names[positions[need.position]])
            return self._sort_arguments(call, out, arguments)


def _invoke(function: Callable[..., Any], keywords: Sequence[str], arguments: Sequence[Any]) -> Any:
    positional = len(arguments) - len(keywords)
    named = dict(zip(keywords, arguments[positional:], strict=True))
    return function(*arguments[:positional], **named)


def _summary(results: Results) -> tuple[Any, ...]:
    return repr(finish(results.nodes, ())), results.is_tuple, [*map(contents, results.captured)]


def _is_operand(value: Any) -> bool:
    if isinstance(value, type):
        return False
    if isinstance(value, numbers.Number | list | tuple | Dim) or TE().recognises(value):
        return True
    return any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS)
