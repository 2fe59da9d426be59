"""`fuse`: a Python function of operators as one kernel."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from akg_compare.errors import DTypeError, FusionWarning, TraceError
from akg_compare.frontend import effects, libraries, running, spellings  # noqa: F401
from akg_compare.frontend.annotated import results as annotated
from akg_compare.frontend.captures import Captures, contents
from akg_compare.frontend.containers import (
    MAX_OPERANDS,
    Fixed,
    Flattened,
    Leaf,
    Role,
    Template,
    fixed_in,
    operands_in,
)
from akg_compare.frontend.dispatch import pieces
from akg_compare.frontend.dispatch.function import (
    Function,
    Results,
    Shapes,
    Specialised,
    Unfinished,
)
from akg_compare.frontend.dispatch.runner import remember
from akg_compare.frontend.facts import facts_of, libraries_of
from akg_compare.frontend.libraries.like_numpy import ERROR_STATE, traps
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.reach import Reach
from akg_compare.frontend.running import CallForm, invoke
from akg_compare.frontend.tracing import (
    Array,
    Facts,
    Hint,
    Retrace,
    RetraceReason,
    UserFunction,
    current_trace,
)
from akg_compare.frontend.values import Traced
from akg_compare.interop.kinds import adapter_of, take
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import kind_of
from akg_compare.ir.program import finish
from akg_compare.runtime import _native

OUT_INSIDE = "out= cannot be used inside a fused function; pass it to the call"
_error_state = ERROR_STATE.get


def fuse(function: UserFunction) -> Fused:
    """Turn a function of NumPy code, or of operators, into kernels with no temporaries.

    Returns a `Fused`, which is called as `function` is. It is traced once for each combination of
    dtypes and ranks; sizes and Python scalars are run-time values. It may take and return dicts,
    lists, tuples and dataclasses, and takes `out=` when it returns one array. A step that cannot
    be traced raises `TraceError`, which names its line.

    >>> @ac.fuse
    ... def rises(x, step):
    ...     return np.count_nonzero(x[1:] - x[:-1] > step)
    >>> int(rises(np.float32([0, 2, 2.5, 9]), step=1.0))
    2
    """
    if not callable(function):
        raise DTypeError(f"fuse takes a function, not {type(function).__name__}; write @ac.fuse")
    return function if isinstance(function, Fused) else Fused(function)


def specialise(
    function: UserFunction,
    inputs: Sequence[Array],
    keywords: tuple[str, ...],
    options: dict[str, object],
    facts: Facts,
) -> Specialised:
    """Trace any function on specs. The last inputs go by `keywords`; `options` are fixed."""
    version, keywords = _Version(Fused(fuse(function)._function)), (*keywords, *options)
    names = version.all_names(keywords, len(inputs) + len(options))[: len(inputs)]
    leaves = [Leaf(name, Role.ARGUMENT) for name in names]
    call = _SingleCall(keywords, (*leaves, *(Fixed(n, "") for n in options.values())), facts)
    shapes = [getattr(each, "shape", ()) for each in inputs]
    while True:
        try:
            return version.traced(call, tuple(map(kind_of, inputs)), shapes)
        except Retrace as need:
            for hint in need.hints:
                if isinstance(hint, tuple) and hint[0] is RetraceReason.VALUE:
                    cause = f"spec {names.index(hint[1]) + 1} is used as an option"
                    raise TraceError(f"{cause}; give it by keyword") from None
            version.hints.update(need.hints)


def unwatched(function: UserFunction, names: Sequence[str]) -> UserFunction:
    """Return `call(out, operands)` for a function of ours, which reads nothing that changes."""
    only = inspect.Parameter.POSITIONAL_ONLY
    function.__signature__ = inspect.Signature([inspect.Parameter(n, only) for n in names])  # type: ignore[attr-defined]
    return functools.partial(_Version(Fused(function)).enter, None)


class Fused:
    """The result of `fuse`. Call it as the function that it wraps."""

    def __init__(self, function: UserFunction) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._alias = function, _Alias(function)
        # What its traces have needed, such as the value of an argument that is an axis.
        self._hints: set[Hint] = set()
        self._current = _Version(self)

    def __call__(self, /, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        version = self._current
        if not version.captures.are_unchanged():
            version.close()
            version = self._current = _Version(self, Captures(self._function))
        # No plan that C finds was made for an error state that raises.
        enter = version.sort_arguments if _error_state(None) and traps() else version.enter
        if not keywords:
            return enter(None, None, arguments)
        out = None if "out" in version.parameters else keywords.pop("out", None)
        call = CallForm(tuple(keywords)) if keywords else None
        return enter(call, out, (*arguments, *keywords.values()))

    def __get__(self, instance: object, owner: type | None = None) -> UserFunction:
        return self if instance is None else types.MethodType(self._method, instance)

    @functools.cached_property
    def _method(self) -> UserFunction:
        """`torch.compile` of a module asks for the file of its `forward`, as of a real function."""
        return functools.wraps(self._function)(lambda *given, **named: self(*given, **named))

    def __reduce__(self) -> tuple[object, ...]:
        found: Any = sys.modules.get(self._alias.get.__module__)
        for name in self._alias.get.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is None or found() is not self._function:
            return Fused, (self._function,)
        # As state, so that the function may refer to this object.
        return object.__new__, (Fused,), found

    def __setstate__(self, get_function: Callable[[], UserFunction]) -> None:
        Fused.__init__(self, get_function())

    def __repr__(self) -> str:
        return f"<fused {getattr(self, '__name__', self._function)}>"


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


class _SingleCall(CallForm):
    """A call that fixes objects which nothing watches, and so shares its trace with no other."""

    __hash__ = object.__hash__


class _Version(Function):
    """A fused function for as long as the values that it captures stay the same."""

    is_users = True

    def __init__(self, fused: Fused, captures: Captures | None = None) -> None:
        super().__init__()
        self._fused, self.hints, self.captures = fused, fused._hints, captures or Captures()
        self.parameters = inspect.signature(fused._function).parameters
        self.enter = _native.dispatcher((self.table, self.sort_arguments, True, True), True)

    def close(self) -> None:
        """Let go of large arrays now: the version itself waits for the garbage collector."""
        self.traces.clear()
        self.table.clear()

    def names(self, options: CallForm | None, count: int) -> Sequence[str]:
        if options and options.templates:
            return [each.name for each in operands_in(options.templates)]
        return self.all_names(options.keywords if options else (), count)

    def trace(self, options: CallForm | None, operands: list[Node], shapes: Shapes) -> Results:
        call, names = options or CallForm(()), self.names(options, len(operands))
        if not call.templates:
            call = call._replace(templates=tuple(Leaf(n, Role.ARGUMENT) for n in names))

        def run(function: UserFunction) -> tuple[Results, bool]:
            return running.run(function, call, operands, shapes, self.hints)

        rehearsed = self.captures.rehearse(lambda copy: _summary(run(copy)[0]))
        results, is_slow = run(self._fused._function)
        self.captures.confirm(rehearsed is not None and rehearsed == _summary(results))
        if is_slow:
            self._warn("a large array that it captures or makes")
        return results

    def all_names(self, keywords: Sequence[str], count: int) -> list[str]:
        parameters = self.parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "extra")
        names += (f"{rest}[{index}]" for index in range(count))
        return [*names[: count - len(keywords)], *keywords]

    def sort_arguments(
        self, call: CallForm | None, out: Array, arguments: tuple[PyTree, ...]
    ) -> PyTree:
        """Handle a call that has no native plan. It is tried again after each new hint."""
        keywords, trace = call.keywords if call else (), current_trace.get()
        if trace or any(isinstance(each, Traced) for each in arguments):
            if out is not None:
                raise DTypeError(OUT_INSIDE)
            function = self._fused._function
            return invoke(trace.inner(function) if trace else function, keywords, arguments)
        if len(arguments) > MAX_OPERANDS:
            raise TraceError(f"a fused function takes up to {MAX_OPERANDS} arguments; stack some")
        names, new, shown = self.all_names(keywords, len(arguments)), set[Hint](), None
        while True:
            try:
                flat, templates = self._flattened(arguments, names)
                return self._run(keywords, templates, flat, out)
            except Retrace as need:
                hints = set(map(flat.qualified, need.hints))
                if hints <= new:
                    raise TraceError(f"{self._fused!r} traces differently each time") from None
                new, shown = new | hints, need.error or shown
                self.hints |= hints
            except Exception:
                self.hints -= new
                if shown:
                    raise shown from None
                raise

    def _flattened(
        self, arguments: Sequence[PyTree], names: Sequence[str]
    ) -> tuple[Flattened, tuple[Template, ...]]:
        """Flatten the arguments by the hints so far, and by those that the code shows it needs."""
        flat = Flattened(self.hints)
        templates = tuple(map(flat.argument, arguments, names))
        function = self._fused._function
        is_pure = self.captures.are_unchanged() and flat.is_constant
        if is_pure and not self._reach.traits:
            return flat, templates
        reach = self._reach if is_pure else Reach(function, fixed_in(templates))
        self.hints |= effects.of_function(reach, flat, is_pure)
        if told := effects.of_call(reach, flat, templates, is_pure) - self.hints:
            flat = Flattened(self.hints | told)
            templates = tuple(map(flat.argument, arguments, names))
        effects.require_distinct(reach, flat, function)
        return flat, templates

    @functools.cached_property
    def _reach(self) -> Reach:
        return Reach(self._fused._function)

    def _run(
        self,
        keywords: tuple[str, ...],
        templates: tuple[Template, ...],
        flat: Flattened,
        out: Array,
    ) -> PyTree:
        operands, facts = tuple(flat.operands), facts_of(flat.operands, flat.names, flat.hints)
        are_operands = all(type(n) is Leaf and n == Leaf(n.name, Role.ARGUMENT) for n in templates)
        call = CallForm(keywords, () if are_operands else templates, facts)
        # Whatever else is written, nothing is before the call has worked.
        target = None if facts.access or flat.sources or annotated.is_masked(out) else out
        if not flat.is_constant:
            with contextlib.closing(_Version(self._fused)) as single:
                result = single._computed(_SingleCall(*call), target, operands)
        elif call == CallForm(keywords):
            result = self.route(call if keywords else None, target, operands)
        else:
            result = self._computed(call, target, operands)
            if are_operands and target is out and not flat.sources:
                self._admit_tensors(call, out, operands)
        if isinstance(result, Unfinished):
            results, values = result
            results.outcome.check_labels(flat)
            if any(position in flat.captured for position, _, _ in results.outcome.updates):
                raise effects.aliased(self._fused._function)
            for at, position in enumerate(results.written, len(values) - len(results.written)):
                if values:
                    annotated.copy(None, _detached(operands[position]), values[at])
                adapter_of(operands[position]).mark_written(operands[position])
            result = results.outcome.made(values, flat)
        for name in flat.left_to_numpy:
            self._warn(name)
        if out is target:
            return result
        if isinstance(result, tuple | list | dict):
            raise DTypeError("out= takes one array, but the function returns several; omit it")
        return annotated.write(out, result)

    def _admit_tensors(self, call: CallForm, out: Array, operands: Sequence[Array]) -> None:
        """Let `enter` find the plan of a call on tensors, unless it rests on more than C sees."""
        options = CallForm(call.keywords) if call.keywords else None
        if not (seen := _native.with_settings(options, out, *operands)):
            return
        if call.facts._replace(is_on_host=True) != libraries_of(operands):
            return
        for is_family in (True, False):
            key = _native.key(is_family, call, out, *operands)
            if isinstance(key, tuple) and (plan := self.table.get(key)):
                remember(self.table, (key[0], seen), plan)

    def _computed(self, call: CallForm, out: Array, operands: Sequence[Array]) -> PyTree:
        if pieces.Part not in map(type, operands):
            return self.call(call, out, *operands)
        if call.facts.is_on_host and not call.facts.access:
            names = self.names(call, len(operands))
            taken = [
                n if type(n) is pieces.Part else take(n, name)
                for n, name in zip(operands, names, strict=True)
            ]
            shapes = [getattr(each, "shape", ()) for each in taken]
            results = self.traced(call, tuple(map(kind_of, taken)), shapes).results
            if (values := pieces.run(results, taken, names)) is not None:
                return results.pack(values)
        return self.call(call, out, *pieces.joined(operands))

    def _warn(self, what: str) -> None:
        code = getattr(self._fused._function, "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else ("<fused>", 0)
        warnings.warn_explicit(
            f"{self._fused!r} has a step that cannot be traced, so NumPy ran it on {what}; "
            "compute that step once before the call, and pass its result in",
            FusionWarning,
            file,
            line,
            registry=vars(self._fused).setdefault("_warned", {}),
        )


def _detached(operand: Array) -> PyTree:
    """The function may have turned gradients off itself, just for its write."""
    return operand.detach() if getattr(operand, "requires_grad", False) else operand


def _summary(results: Results) -> tuple[object, ...]:
    described = repr((finish(results.nodes, ()), results.is_tuple, results[3:]))
    return described, [*map(contents, results.captured)]
