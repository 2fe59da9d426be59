"""Chooses how a call runs: traced whole, step by step, or as the plain function.

The choice rests on the function and on its operands' types and sizes, and never on a timing.
"""

from __future__ import annotations

import enum
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, Error, LabelError, ScalarOverflowError, TraceError
from akg_compare.frontend import bytecode, pytrees, running
from akg_compare.frontend.annotated import results as annotated
from akg_compare.frontend.captures import Captures
from akg_compare.frontend.containers import Flattened
from akg_compare.frontend.dispatch.function import Results, Shapes
from akg_compare.frontend.dispatch.runner import remember
from akg_compare.frontend.facts import libraries_of
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.running import CallForm, ImpureError, invoke
from akg_compare.frontend.stepwise import recording
from akg_compare.frontend.stepwise.recordable import NUMBERS
from akg_compare.frontend.stepwise.tapes import Break, Pass, Progress
from akg_compare.frontend.tracing import Array, UserFunction, current_trace
from akg_compare.frontend.values import Traced
from akg_compare.frontend.whole import Version
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.ir import inference
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import kind_of
from akg_compare.ir.ops import Op

# From this many elements, a step takes some twenty times as long as recording it.
LEAST_ELEMENTS = 1 << 18
# After its captured values have changed so often, tracing again costs more than it gains.
_MOST_CHANGES = 8
_MOST_ITEMS, _MOST_VALUES = 16, 256
_FLAGS = {bool, str, type(None)}
# What a whole trace raises, before any write, where the plain function may have an answer.
_REFUSALS = TraceError, DTypeError, LabelError, ScalarOverflowError


class Way(enum.Enum):
    WHOLE, STEPWISE, PLAIN = "whole", "stepwise", "plain"


class Route(NamedTuple):
    """How a call runs, and why its Python does. `error` is that of a trace which failed."""

    way: Way
    reason: str = ""
    error: Exception | None = None
    # Whether the trace can take over if the plain function raises, as for torch's names on arrays.
    has_trace: bool = False
    # Whether it would be traced whole if its arrays were larger.
    is_small: bool = False


_WHOLE = Route(Way.WHOLE)


class Survey:
    """What a route depends on. `form` has the types and the flags, and `sizes` the rest."""

    __slots__ = ("form", "is_arrow", "is_foreign", "is_numpy", "is_staged", "largest", "sizes")

    def __init__(self, call: CallForm | None, arguments: Sequence[PyTree]) -> None:
        form, sizes, largest, pending = [call], list[object](), 0, [*arguments]
        self.is_numpy, self.is_foreign, self.is_staged, self.is_arrow = True, False, False, False
        for value in pending:
            kind: PyTree = type(value)
            if kind is np.ndarray and value.dtype.kind in "biufc":
                form += value.dtype, value.ndim
                sizes.append(value.shape)
                largest = max(largest, value.size)
                continue
            form.append(value if kind in _FLAGS else kind)
            if kind is int:
                sizes.append(value)
            elif kind in NUMBERS or kind in _FLAGS:
                pass
            elif kind in (tuple, list, dict) or pytrees.is_record(kind):
                items = value if kind in (tuple, list) else (pytrees.entries(value) or {}).values()
                sizes.append(len(items))
                pending += itertools.islice(items, _MOST_ITEMS * (len(pending) < _MOST_VALUES))
            elif not (kind is FunctionType or isinstance(value, type | np.dtype | np.ufunc)):
                largest = max(largest, self._other(value, form, sizes))
        self.form, self.sizes, self.largest = tuple(form), tuple(sizes), largest

    def _other(self, value: Array, form: list[PyTree], sizes: list[object]) -> int:
        adapter = kinds.adapter_of(value)
        self.is_staged |= isinstance(value, Traced) or adapter.place(value) > Place.GPU
        self.is_numpy = False
        if self.is_staged or adapter not in (kinds.TORCH, kinds.JAX):
            self.is_foreign = True
            self.is_arrow |= type(value).__module__.startswith("pyarrow")
            form.append(value.dtype if isinstance(value, np.ndarray) else None)
            return 0
        is_tensor = adapter is kinds.TORCH
        form += value.dtype, value.ndim, is_tensor and _needs_gradient(value)
        sizes.append(None if is_tensor and value.is_nested else value.shape)
        return value.numel() if is_tensor else 0


def _needs_gradient(value: Array) -> bool:
    return getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


class _DeclinedError(Exception):
    """The whole trace has failed with `args[0]`, and nothing has changed."""


class Router(Version):
    """A fused function that is not strict. It traces the function only if that is surely pure."""

    _routes: dict[object, Route]
    # Why its Python runs at every call, whatever the arguments.
    _cause = ""
    _changes = 0

    def __init__(self, *given: PyTree) -> None:
        super().__init__(*given)
        self._routes = {}

    def renewed(self) -> Version:
        if self._cause:
            return self
        made = super().renewed()
        assert isinstance(made, Router)
        made._changes = self._changes + 1
        if not made.captures.are_unchanged():
            made._give_up(made.captures.cause)
        elif made._changes > _MOST_CHANGES:
            made._give_up(self.captures.cause)
        return made

    @property
    def _place(self) -> str:
        return bytecode.place_of(self.function)

    def _give_up(self, cause: str) -> None:
        self._cause, self.captures, self._routes = cause, Captures(), {}
        self.close()

    def trace(self, options: CallForm | None, operands: list[Node], shapes: Shapes) -> Results:
        try:
            return self.traced_purely(options, operands, shapes)
        except Exception as error:
            raise _DeclinedError(error) from None

    def sort_arguments(
        self, call: CallForm | None, out: Array, arguments: tuple[PyTree, ...]
    ) -> PyTree:
        survey = Survey(call, arguments)
        if current_trace.get() or self._is_strict(survey):
            return self._strict().sort_arguments(call, out, arguments)
        if self._changes > _MOST_CHANGES and survey.is_foreign:
            # The kind of a column's results must not change with the number of calls.
            fresh = Router(self.function, self.hints).renewed()
            return fresh.sort_arguments(call, out, arguments)
        route = self._chosen(survey, call, arguments)
        if route.has_trace and out is None:
            try:
                return invoke(self.function, call.keywords if call else (), arguments)
            except Exception:
                remember(self._routes, (survey.form, survey.sizes), _WHOLE)
        if route.way is Way.WHOLE or route.has_trace:
            try:
                return super().sort_arguments(call, out, arguments)
            except (_DeclinedError, *_REFUSALS) as error:
                # A bad `out` is found only after the function's writes.
                if out is not None and isinstance(error, DTypeError):
                    raise
                route = self._declined(error)
        result = self._in_python(route, survey, call.keywords if call else (), arguments)
        if out is not None and isinstance(result, tuple | list | dict):
            raise DTypeError("out= takes one array, but the function returns several; omit it")
        return result if out is None else annotated.write(out, result)

    def _is_strict(self, survey: Survey) -> bool:
        """Lazy values have no data to branch on, and Arrow's columns no operators of their own."""
        return survey.is_staged or (survey.is_arrow and bool(self._cause))

    def _strict(self) -> Version:
        if self._cause:
            return Version(self.function, self.hints, Captures(self.function))
        if "_sibling" not in vars(self):
            self._sibling = Version(self.function, self.hints, self.captures)
        return self._sibling

    def route_of(self, call: CallForm | None, arguments: tuple[PyTree, ...]) -> Route:
        """Return the route of a call, without running the user's own function on its arguments."""
        survey = Survey(call, arguments)
        route = _WHOLE if self._is_strict(survey) else self._chosen(survey, call, arguments)
        if route.way is not Way.STEPWISE:
            return route
        if isinstance(code := recording.code_of(self.function), str):
            return route._replace(way=Way.PLAIN, reason=f"{route.reason}; and {code}")
        return route._replace(way=Way.PLAIN) if survey.largest < LEAST_ELEMENTS else route

    def _chosen(
        self, survey: Survey, call: CallForm | None, arguments: tuple[PyTree, ...]
    ) -> Route:
        key = survey.form, survey.sizes
        if route := self._routes.get(key) or self._routes.get(survey.form):
            return route
        if self._cause:
            return Route(Way.STEPWISE, self._cause)
        try:
            route = self.retried(call, arguments, lambda *flat: self._judged(survey, *flat))
        except (_DeclinedError, *_REFUSALS) as error:
            return self._declined(error)
        remember(self._routes, survey.form if route.way is Way.STEPWISE else key, route)
        return route

    def _declined(self, error: Exception) -> Route:
        cause = error.args[0] if isinstance(error, _DeclinedError) else error
        if isinstance(cause, ImpureError):
            self._give_up(str(cause))
        return Route(Way.STEPWISE, str(cause), cause)

    def check(self, flat: Flattened) -> None:
        if not flat.is_constant:
            cause = f"it is passed {flat.varying or 'a container'}, which cannot be watched"
            raise _DeclinedError(TraceError(f"{cause}{self._place}"))

    def _judged(self, survey: Survey, call: CallForm, flat: Flattened) -> Route:
        """Trace a call, and say whether its kernels would pay."""
        if survey.is_foreign or flat.sources:
            return _WHOLE
        operands, is_on_host = flat.operands, call.facts.is_on_host
        has_gradient = any(map(_needs_gradient, operands))
        if not (is_on_host or has_gradient):
            return _WHOLE
        taken = [*map(kinds.take, operands, flat.names)] if is_on_host else operands
        shapes = [tuple(getattr(each, "shape", ())) for each in taken]
        options = None if call == CallForm(()) else call
        results, runner = self.traced(options, tuple(map(kind_of, taken)), shapes)
        if has_gradient and any(dtypes.is_inexact(each.dtype) for each in results.nodes):
            return Route(Way.STEPWISE, f"a kernel's result would have no gradient{self._place}")
        # NumPy's functions give a tensor back only when they are traced.
        if not survey.is_numpy and "numpy" in map(bytecode.package_of, self.reach.variables):
            return _WHOLE
        if any(map(_is_view, results.nodes)):
            return Route(Way.STEPWISE, f"a kernel would copy a view that it returns{self._place}")
        is_native = not call.templates and call.facts == libraries_of(operands) and results.is_plain
        if is_native and not (has_gradient or kinds.gives_jax(operands)):
            return _WHOLE
        try:
            _, found = inference.resolve(
                runner.program, [*shapes, *(n.shape for n in results.captured)]
            )
        except Error:
            return _WHOLE
        sizes = (math.prod(n for n in each if isinstance(n, int)) for each in found.values())
        if max(sizes, default=0) >= LEAST_ELEMENTS:
            return _WHOLE
        reason = f"its arrays are too small to pay for unpacking its arguments{self._place}"
        writes = results.written or (results.outcome and results.outcome.updates)
        return Route(Way.PLAIN, reason, has_trace=not writes, is_small=True)

    def _in_python(
        self, route: Route, survey: Survey, keywords: Sequence[str], arguments: Sequence[PyTree]
    ) -> PyTree:
        own = None
        try:
            if route.way is Way.PLAIN or survey.largest < LEAST_ELEMENTS:
                result = invoke(self.function, keywords, arguments)
            else:
                own = Progress(LEAST_ELEMENTS)
                result = recording.run(self.function, *running.split(keywords, arguments), own)
        except Exception:
            # Our error names the line and the fix, unless it only says what cannot be traced.
            if isinstance(route.error, Error) and not isinstance(route.error, TraceError):
                raise route.error from None
            raise
        if route.error:
            remember(self._routes, survey.form, route._replace(error=None))
        if own and not own.recorded:
            remember(self._routes, (survey.form, survey.sizes), Route(Way.PLAIN, route.reason))
        return result


def _is_view(node: Node) -> bool:
    while node.op is Op.VIEW:
        node = node.operands[0]
    return node.op is Op.ARGUMENT and bool(node.rank)


def observed(
    function: UserFunction,
    arguments: Sequence[PyTree],
    keywords: dict[str, PyTree],
    listener: Callable[[Pass | Break], None],
) -> None:
    """Run a function step by step, however small its arrays, and tell what runs where."""
    largest = Survey(None, [*arguments, *keywords.values()]).largest
    least = LEAST_ELEMENTS if largest >= LEAST_ELEMENTS else 2
    recording.run(function, arguments, keywords, Progress(least, listener))
