"""Chooses how a call runs: traced whole, step by step, or as the plain function.

The choice rests on the function and on its operands' types and sizes, and never on a timing.
"""

from __future__ import annotations

import enum
import functools
import math
import sys
import traceback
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
from akg_compare.frontend.reach import Reach, is_array
from akg_compare.frontend.running import CallForm, ImpureError, invoke
from akg_compare.frontend.stepwise import recording
from akg_compare.frontend.stepwise.recordable import NUMBERS
from akg_compare.frontend.stepwise.tapes import Break, Pass, Progress
from akg_compare.frontend.tracing import Array, UserFunction, current_trace
from akg_compare.frontend.values import Traced
from akg_compare.frontend.whole import Version
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.torch_tensors import has_duals
from akg_compare.ir import inference
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import kind_of
from akg_compare.ir.ops import Op

# From this many elements, a step takes some twenty times as long as recording it.
LEAST_ELEMENTS = 1 << 18
# After its captured values have changed so often, tracing again costs more than it gains.
_MOST_CHANGES = 8
_MOST_ITEMS, _MOST_VALUES = 16, 256
_FLAGS = {bool, str, type(None), type(...)}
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
    # Whether recording a call of this scale has saved more than it cost, once one has shown that.
    has_paid: bool | None = None


_WHOLE = Route(Way.WHOLE)
# For a call with tensors that a survey does not reach: those of the next may need a gradient.
_WHOLE_ONCE = Route(Way.WHOLE)


class _Sort:
    """What a survey notes of a value, which its type decides."""

    FLAG, INTEGER, FIXED, SEQUENCE, RECORD, TENSOR, JAX, COLUMN, FOREIGN = range(9)


@functools.lru_cache(maxsize=1024)
def _sort_of(kind: type) -> int:
    if kind in _FLAGS or kind is int:
        return _Sort.INTEGER if kind is int else _Sort.FLAG
    if kind in NUMBERS or kind is FunctionType or issubclass(kind, type | np.dtype | np.ufunc):
        return _Sort.FIXED
    if kind in (tuple, list, dict) or pytrees.is_record(kind):
        return _Sort.SEQUENCE if kind in (tuple, list) else _Sort.RECORD
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _Sort.TENSOR
    if (package := bytecode.package_of(kind)) in ("jax", "jaxlib"):
        return _Sort.JAX
    # Any other object's `dtype` might run the user's code.
    is_known = issubclass(kind, np.ndarray) or package in ("pandas", "polars", "xarray")
    return _Sort.COLUMN if is_known and hasattr(kind, "dtype") else _Sort.FOREIGN


class Survey:
    """What a route depends on. `form` has the types and the flags, and `sizes` the rest.

    Every small call that is not traced whole pays for this, so it reads no more than it must.
    """

    __slots__ = ("form", "largest", "others", "sizes")

    def __init__(self, call: CallForm | None, arguments: Sequence[PyTree]) -> None:
        form: list[PyTree] = [call and call.keywords]
        sizes: list[object] = []
        # The arrays and the objects that are not NumPy's.
        self.others: list[Array] = []
        largest, pending = 0, [*arguments]
        for value in pending:
            kind: PyTree = type(value)
            if kind is np.ndarray and value.dtype.kind in "biufc":
                form += value.dtype, value.ndim
                sizes.append(value.shape)
                largest = value.size if value.size > largest else largest
                continue
            if kind is float:
                form.append(kind)
                continue
            sort = _sort_of(kind)
            form.append(value if sort == _Sort.FLAG else kind)
            if sort == _Sort.INTEGER:
                sizes.append(value)
            elif sort in (_Sort.SEQUENCE, _Sort.RECORD):
                is_record = sort == _Sort.RECORD
                items = [*(pytrees.entries(value) or {}).values()] if is_record else value
                sizes.append(len(items))
                pending += items[: _MOST_ITEMS * (len(pending) < _MOST_VALUES)]
            elif sort == _Sort.TENSOR:
                self.others.append(value)
                form += value.dtype, value.ndim, _needs_gradient(value)
                shape = () if value.is_nested else value.shape
                # A traced size must not be compared, or torch would guard on it.
                if type(size := math.prod(shape)) is int:
                    sizes.append(shape)
                    largest = size if size > largest else largest
            elif sort >= _Sort.JAX:
                self.others.append(value)
                if sort != _Sort.FOREIGN:
                    form += getattr(value, "dtype", None), getattr(value, "ndim", None)
                if sort == _Sort.JAX:
                    sizes.append(getattr(value, "shape", None))
        self.form, self.sizes, self.largest = tuple(form), tuple(sizes), largest

    @property
    def scale(self) -> object:
        """What calls share if their largest arrays are within the same power of two."""
        return self.form, self.largest.bit_length()

    @property
    def is_staged(self) -> bool:
        is_traced = any(isinstance(each, Traced) for each in self.others)
        # An xarray that Dask backs has lazy steps of its own, so it may run as any column does.
        bare = (each for each in self.others if not hasattr(type(each), "dims"))
        return is_traced or kinds.place_of(*bare) > Place.GPU

    @property
    def is_foreign(self) -> bool:
        return any(kinds.adapter_of(n) not in (kinds.TORCH, kinds.JAX) for n in self.others)

    @property
    def is_arrow(self) -> bool:
        return any(type(each).__module__.startswith("pyarrow") for each in self.others)


def _needs_gradient(value: Array) -> bool:
    if (requires_grad := getattr(value, "requires_grad", None)) is None:
        return False
    return has_duals() or (requires_grad and sys.modules["torch"].is_grad_enabled())


class _DeclinedError(Exception):
    """The whole trace has failed with `args[0]`, and nothing has changed."""


class Router(Version):
    """A fused function that is not strict. It traces the function only if that is surely pure."""

    _routes: dict[object, Route]
    # Why its Python runs at every call, whatever the arguments.
    cause = ""
    _changes = 0

    def __init__(self, *given: PyTree) -> None:
        super().__init__(*given)
        self._routes = {}
        # Beside arrays and lists, the types on which it has run as itself, and which are tensors.
        self._met = dict.fromkeys((*NUMBERS, *_FLAGS), False)

    def renewed(self) -> Router:
        if self.cause:
            return self
        made = super().renewed()
        assert isinstance(made, Router)
        made._changes = self._changes + 1
        if not made.captures.are_unchanged():
            made._give_up(made.captures.cause)
        elif made._changes > _MOST_CHANGES:
            made._give_up(self.captures.cause)
            made.enter = made._enter_or_trace
        return made

    @property
    def _place(self) -> str:
        return bytecode.place_of(self.function)

    def _give_up(self, cause: str) -> None:
        self.cause, self.captures, self._routes = cause, Captures(), {}
        # C has no plan to find.
        self.enter = self._enter_in_python
        self.close()

    def _enter_in_python(
        self, call: CallForm | None, out: Array, arguments: tuple[PyTree, ...]
    ) -> PyTree:
        if out is None and self._is_small(arguments):
            return invoke(self.function, call.keywords if call else (), arguments)
        return self.sort_arguments(call, out, arguments)

    def _enter_or_trace(
        self, call: CallForm | None, out: Array, arguments: tuple[PyTree, ...]
    ) -> PyTree:
        """Run a pure function whose captures keep changing. What worked at first must go on so."""
        try:
            return self._enter_in_python(call, out, arguments)
        except (AttributeError, TypeError):
            if "writes" in self.reach.traits or (fresh := self._fresh()).cause:
                raise
        return fresh.sort_arguments(call, out, arguments)

    def _fresh(self) -> Router:
        return Router(self.function, self.hints).renewed()

    def _is_small(self, values: Sequence[PyTree]) -> bool:
        """Say, in a fraction of a survey's time, that a call is surely too small to record."""
        for value in values:
            if (kind := type(value)) is np.ndarray:
                if value.size >= LEAST_ELEMENTS:
                    return False
            elif kind is tuple or kind is list:
                if not NUMBERS.issuperset(map(type, value[:_MOST_ITEMS])):
                    return False
            elif (is_tensor := self._met.get(kind)) is None or (
                is_tensor and value.numel() >= LEAST_ELEMENTS
            ):
                return False
        return not current_trace.get()

    def trace(self, options: CallForm | None, operands: list[Node], shapes: Shapes) -> Results:
        try:
            return self.traced_purely(options, operands, shapes)
        except Exception as error:
            raise _DeclinedError(error) from None

    def sort_arguments(
        self, call: CallForm | None, out: Array, arguments: tuple[PyTree, ...]
    ) -> PyTree:
        survey = Survey(call, arguments)
        route = self._known(survey)
        # Calls like this one have run the function itself, which also serves under torch's tracers.
        is_plain = route and route.way is not _WHOLE.way and not _is_recorded(route, survey)
        if current_trace.get() or (not is_plain and survey.is_staged):
            return self._strict().sort_arguments(call, out, arguments)
        if survey.others and self._needs_fresh(survey):
            return self._fresh().sort_arguments(call, out, arguments)
        if not route and self._tries_strictly(survey, arguments):
            try:
                return self._strict().sort_arguments(call, out, arguments)
            except TraceError as error:
                route = self._declined(error)
        route = route or self._chosen(survey, call, arguments)
        if is_plain and out is None and not route.has_trace:
            return invoke(self.function, call.keywords if call else (), arguments)
        if route.has_trace and out is None:
            try:
                return self._in_python(route, survey, call.keywords if call else (), arguments)
            except Exception as error:
                # Running out of memory is no reason to drop a gradient.
                if "Memory" in type(error).__name__:
                    raise
        if route.way is Way.WHOLE or route.has_trace:
            try:
                result = super().sort_arguments(call, out, arguments)
            except (_DeclinedError, *_REFUSALS) as error:
                # A bad `out` is found only after the function's writes.
                if out is not None and isinstance(error, DTypeError):
                    raise
                route = self._declined(error)
            else:
                if route.has_trace and out is None:
                    remember(self._routes, (survey.form, survey.sizes), _WHOLE)
                return result
        result = self._in_python(route, survey, call.keywords if call else (), arguments)
        if out is not None and isinstance(result, tuple | list | dict):
            raise DTypeError("out= takes one array, but the function returns several; omit it")
        return result if out is None else annotated.write(out, result)

    def _needs_fresh(self, survey: Survey) -> bool:
        """The kind of a call's results must not change with the number of calls."""
        is_changing = self._changes > _MOST_CHANGES
        return is_changing and (survey.is_foreign or self._mixes_libraries(survey))

    def _mixes_libraries(self, survey: Survey) -> bool:
        """NumPy's functions give a tensor back only when they are traced."""
        return bool(survey.others) and "numpy" in map(bytecode.package_of, self.reach.variables)

    def _tries_strictly(self, survey: Survey, arguments: Sequence[PyTree]) -> bool:
        """Arrow's columns have few operators, so trace on them if a refusal can be undone."""
        has_object = not bytecode.LIBRARIES.issuperset(map(bytecode.package_of, survey.others))
        if not (survey.is_arrow and (self.cause or has_object)):
            return False
        reach = Reach(self.function, [each for each in arguments if not is_array(each)])
        return not (reach.effect or ("writes" in reach.traits and reach.arrays))

    def _strict(self) -> Version:
        if self.cause:
            return Version(self.function, self.hints, Captures(self.function))
        if "_sibling" not in vars(self):
            self._sibling = Version(self.function, self.hints, self.captures)
        return self._sibling

    def route_of(self, call: CallForm | None, arguments: tuple[PyTree, ...]) -> Route:
        """Return the route of a call, without running the user's own function on its arguments."""
        survey = Survey(call, arguments)
        if self._needs_fresh(survey):
            return self._fresh().route_of(call, arguments)
        is_strict = not self._known(survey) and self._tries_strictly(survey, arguments)
        route = _WHOLE if is_strict or survey.is_staged else self._chosen(survey, call, arguments)
        if route.way is not Way.STEPWISE:
            return route
        if isinstance(code := recording.code_of(self.function), str):
            return route._replace(way=Way.PLAIN, reason=f"{route.reason}; and {code}")
        return route._replace(way=Way.PLAIN) if survey.largest < LEAST_ELEMENTS else route

    def _known(self, survey: Survey) -> Route | None:
        get, form = self._routes.get, survey.form
        is_large = survey.largest >= LEAST_ELEMENTS
        return get((form, survey.sizes)) or (get(survey.scale) if is_large else None) or get(form)

    def _chosen(
        self, survey: Survey, call: CallForm | None, arguments: tuple[PyTree, ...]
    ) -> Route:
        if route := self._known(survey):
            return route
        if self.cause:
            for kind in map(type, survey.others):
                remember(self._met, kind, _sort_of(kind) == _Sort.TENSOR)
            remember(self._routes, survey.form, route := Route(Way.STEPWISE, self.cause))
            return route
        key = survey.form, survey.sizes
        try:
            route = self.retried(call, arguments, lambda *flat: self._judged(survey, *flat))
        except (_DeclinedError, *_REFUSALS) as error:
            return self._declined(error)
        if route is not _WHOLE_ONCE:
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
        operands, is_on_host = flat.operands, call.facts.is_on_host
        has_gradient = any(map(_needs_gradient, operands))
        loses_gradient = f"a kernel's result would have no gradient{self._place}"
        is_seen = sum(map(kinds.TORCH.recognises, operands)) <= len(survey.others)
        whole = _WHOLE if is_seen else _WHOLE_ONCE
        if has_gradient and (survey.is_foreign or flat.sources):
            return Route(Way.STEPWISE, loses_gradient, has_trace="writes" not in self.reach.traits)
        if survey.is_foreign or flat.sources or not (is_on_host or has_gradient):
            return whole
        taken = [*map(kinds.take, operands, flat.names)] if is_on_host else operands
        shapes = [tuple(getattr(each, "shape", ())) for each in taken]
        options = None if call == CallForm(()) else call
        results, runner = self.traced(options, tuple(map(kind_of, taken)), shapes)
        writes = results.written or (results.outcome and results.outcome.updates)
        if has_gradient and any(dtypes.is_inexact(each.dtype) for each in results.nodes):
            return Route(Way.STEPWISE, loses_gradient, has_trace=not writes)
        if self._mixes_libraries(survey):
            return whole
        if any(map(_is_view, results.nodes)):
            reason = f"it returns a view or a bare copy of an argument{self._place}"
            return Route(Way.STEPWISE, reason, has_trace=not writes)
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
            return whole
        reason = f"its steps are too small to pay for unpacking its arguments{self._place}"
        return Route(Way.PLAIN, reason, has_trace=not writes, is_small=True)

    def _in_python(
        self, route: Route, survey: Survey, keywords: Sequence[str], arguments: Sequence[PyTree]
    ) -> PyTree:
        own = None
        try:
            if not _is_recorded(route, survey):
                result = invoke(self.function, keywords, arguments)
            else:
                own = Progress(LEAST_ELEMENTS)
                result = recording.run(self.function, *running.split(keywords, arguments), own)
        except Exception as error:
            if route.error and _explains(route.error, error):
                raise route.error from None
            raise
        # Of columns, any other refusal may be of these data alone, such as of their labels.
        if route.error and (isinstance(route.error, TraceError) or not survey.is_foreign):
            remember(self._routes, survey.form, route._replace(error=None))
            if survey.is_foreign:
                self._routes.pop((survey.form, survey.sizes), None)
        # A verdict stands for good, so equal calls give equal bits.
        has_paid = own.has_paid(survey.largest) if own else None
        if has_paid is not None and route.has_paid is None:
            way = Way.STEPWISE if has_paid else Way.PLAIN
            verdict = route._replace(way=way, error=None, has_paid=has_paid)
            remember(self._routes, survey.scale, verdict)
        return result


def _is_recorded(route: Route, survey: Survey) -> bool:
    return survey.largest >= LEAST_ELEMENTS and route.way is Way.STEPWISE


def _explains(ours: Exception, theirs: Exception) -> bool:
    """Our error names the fix, if it is of the same line and not only about what can be traced."""
    if not isinstance(ours, Error) or isinstance(ours, TraceError):
        return False
    text, frames = traceback.format_exception_only(ours), traceback.walk_tb(theirs.__traceback__)
    places = (bytecode.place(frame.f_code.co_filename, line).strip() for frame, line in frames)
    return any(each in "".join(text) for each in places)


def _is_view(node: Node) -> bool:
    while node.op is Op.VIEW:
        node = node.operands[0]
    return node.op is Op.ARGUMENT and bool(node.rank)


def observed(
    function: UserFunction,
    arguments: Sequence[PyTree],
    keywords: dict[str, PyTree],
    listener: Callable[[Pass | Break], None],
    follow: Callable[[object], UserFunction | None] | None = None,
) -> Progress:
    """Run a function step by step, however small its arrays, and tell what runs where."""
    largest = Survey(None, [*arguments, *keywords.values()]).largest
    least = LEAST_ELEMENTS if largest >= LEAST_ELEMENTS else 2
    recording.run(function, arguments, keywords, own := Progress(least, listener, follow))
    return own
