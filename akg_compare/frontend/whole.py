"""A fused function that is traced whole: its arguments, its retries and its writes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from akg_compare.errors import DTypeError, FusionWarning, TraceError
from akg_compare.frontend import bytecode, effects, libraries, running, spellings  # noqa: F401
from akg_compare.frontend.annotated import results as annotated
from akg_compare.frontend.captures import Captures, contents, is_fused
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
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.reach import Reach
from akg_compare.frontend.running import CallForm, ImpureError, invoke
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
T = TypeVar("T")


def specialise(
    function: UserFunction,
    inputs: Sequence[Array],
    keywords: tuple[str, ...],
    options: dict[str, object],
    facts: Facts,
) -> Specialised:
    """Trace any function on specs. The last inputs go by `keywords`; `options` are fixed."""
    version, keywords = Version(unfused(function)), (*keywords, *options)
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


def unfused(function: UserFunction) -> UserFunction:
    if not callable(function):
        raise DTypeError(
            f"the function is a {type(function).__name__}; pass an operator or a function"
        )
    return function._function if is_fused(function) else function  # type: ignore[attr-defined]


def unwatched(function: UserFunction, names: Sequence[str]) -> UserFunction:
    """Return `call(out, operands)` for a function of ours, which reads nothing that changes."""
    only = inspect.Parameter.POSITIONAL_ONLY
    function.__signature__ = inspect.Signature([inspect.Parameter(n, only) for n in names])  # type: ignore[attr-defined]
    return functools.partial(Version(function).enter, None)


class _SingleCall(CallForm):
    """A call that fixes objects which nothing watches, and so shares its trace with no other."""

    __hash__ = object.__hash__


class Version(Function):
    """A fused function for as long as the values that it captures stay the same."""

    is_users = True
    # Whether the function is one of ours, which captures only constants.
    reads_nothing = False

    def __init__(
        self,
        function: UserFunction,
        hints: set[Hint] | None = None,
        captures: Captures | None = None,
    ) -> None:
        """`hints` are what its traces have needed, such as the value of an axis."""
        super().__init__()
        self.function, self.captures = function, captures or Captures()
        self.hints = set[Hint]() if hints is None else hints
        try:
            self.parameters = inspect.signature(function).parameters
        except ValueError:
            # A function in C may not say.
            self.parameters = inspect.signature(lambda *arguments, **keywords: None).parameters
        # Whether `out=` is the function's own to handle.
        self.takes_out = any(
            name == "out" or each.kind is each.VAR_KEYWORD for name, each in self.parameters.items()
        )
        self.enter = _native.dispatcher((self.table, self.sort_arguments, True, True), True)

    def __repr__(self) -> str:
        return f"<fused {getattr(self.function, '__name__', self.function)}>"

    def renewed(self) -> Version:
        """Return the version for the values that it captures now."""
        self.close()
        return type(self)(self.function, self.hints, Captures(self.function))

    def close(self) -> None:
        """Let go of large arrays now: the version itself waits for the garbage collector."""
        self.traces.clear()
        self.table.clear()

    def names(self, options: CallForm | None, count: int) -> Sequence[str]:
        if options and options.templates:
            return [each.name for each in operands_in(options.templates)]
        return self.all_names(options.keywords if options else (), count)

    def trace(self, options: CallForm | None, operands: list[Node], shapes: Shapes) -> Results:
        run = self._runner(options, operands, shapes)
        rehearsed = None
        with contextlib.suppress(Exception):
            rehearsed = self.captures.rehearse(lambda copy: _summary(run(copy)[0]))
        results, is_slow = run(self.function)
        self.captures.confirm(rehearsed is not None and rehearsed == _summary(results))
        if is_slow:
            self._warn("a large array that it captures or makes")
        return results

    def traced_purely(
        self, options: CallForm | None, operands: list[Node], shapes: Shapes
    ) -> Results:
        """Trace only the function's private copy, and refuse it if that has any effect."""
        run = self._runner(options, operands, shapes)
        found = self.captures.rehearse(lambda copy: run(copy, must_be_pure=True))
        place = bytecode.place_of(self.function)
        if self.captures.printed:
            raise ImpureError(self.captures.cause)
        if found is None or found[1] or not self.captures.are_unchanged():
            raise TraceError(
                f"it makes a large array outside a kernel, or its captures changed{place}"
            )
        return found[0]

    def _runner(
        self, options: CallForm | None, operands: list[Node], shapes: Shapes
    ) -> Callable[..., tuple[Results, bool]]:
        call, names = options or CallForm(()), self.names(options, len(operands))
        if not call.templates:
            call = call._replace(templates=tuple(Leaf(n, Role.ARGUMENT) for n in names))
        return functools.partial(
            running.run, call=call, nodes=operands, shapes=shapes, hints=self.hints
        )

    def all_names(self, keywords: Sequence[str], count: int) -> list[str]:
        parameters = self.parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "extra")
        names += (f"{rest}[{index}]" for index in range(count))
        return [*names[: count - len(keywords)], *keywords]

    def sort_arguments(
        self, call: CallForm | None, out: Array, arguments: tuple[PyTree, ...]
    ) -> PyTree:
        """Handle a call that has no native plan."""
        keywords, trace = call.keywords if call else (), current_trace.get()
        if trace or any(isinstance(each, Traced) for each in arguments):
            if out is not None:
                raise DTypeError(OUT_INSIDE)
            function = self.function
            return invoke(trace.inner(function) if trace else function, keywords, arguments)
        return self.retried(call, arguments, functools.partial(self._run, out))

    def check(self, flat: Flattened) -> None:
        """Refuse arguments before the function runs on them."""

    def retried(
        self,
        call: CallForm | None,
        arguments: Sequence[PyTree],
        act: Callable[[CallForm, Flattened], T],
    ) -> T:
        """Flatten the arguments and act on them, again after each new hint."""
        keywords = call.keywords if call else ()
        if len(arguments) > MAX_OPERANDS:
            raise TraceError(f"a fused function takes up to {MAX_OPERANDS} arguments; stack some")
        names, new, shown = self.all_names(keywords, len(arguments)), set[Hint](), None
        while True:
            try:
                flat, templates = self._flattened(arguments, names)
                facts = facts_of(flat.operands, flat.names, flat.hints)
                are_operands = all(
                    type(n) is Leaf and n == Leaf(n.name, Role.ARGUMENT) for n in templates
                )
                return act(CallForm(keywords, () if are_operands else templates, facts), flat)
            except Retrace as need:
                hints = set(map(flat.qualified, need.hints))
                if hints <= new:
                    raise TraceError(f"{self!r} traces differently each time") from None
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
        self.check(flat)
        function = self.function
        is_pure = (self.reads_nothing or self.captures.are_unchanged()) and flat.is_constant
        if is_pure and not self.reach.traits:
            return flat, templates
        reach = self.reach if is_pure else Reach(function, fixed_in(templates))
        self.hints |= effects.of_function(reach, flat, is_pure)
        if told := effects.of_call(reach, flat, templates, is_pure) - self.hints:
            flat = Flattened(self.hints | told)
            templates = tuple(map(flat.argument, arguments, names))
        self.check(flat)
        effects.require_distinct(reach, flat, function)
        return flat, templates

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach(self.function)

    def _run(self, out: Array, call: CallForm, flat: Flattened) -> PyTree:
        operands, (keywords, _, facts) = tuple(flat.operands), call
        # Whatever else is written, nothing is before the call has worked.
        target = None if facts.access or flat.sources or annotated.is_masked(out) else out
        if not flat.is_constant:
            with contextlib.closing(Version(self.function, self.hints)) as single:
                result = single._computed(_SingleCall(*call), target, operands)
        elif call == CallForm(keywords):
            result = self.route(call if keywords else None, target, operands)
        else:
            result = self._computed(call, target, operands)
            if not call.templates and target is out and not flat.sources:
                self._admit_tensors(call, out, operands)
        if isinstance(result, Unfinished):
            results, values = result
            results.outcome.check_labels(flat)
            if any(position in flat.captured for position, _, _ in results.outcome.updates):
                raise effects.aliased(self.function)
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
        code = getattr(self.function, "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else ("<fused>", 0)
        warnings.warn_explicit(
            f"{self!r} has a step that cannot be traced, so NumPy ran it on {what}; "
            "compute that step once before the call, and pass its result in",
            FusionWarning,
            file,
            line,
            registry=getattr(self.function, "__globals__", {}).setdefault(
                "__warningregistry__", {}
            ),
        )


def _detached(operand: Array) -> PyTree:
    """The function may have turned gradients off itself, just for its write."""
    return operand.detach() if getattr(operand, "requires_grad", False) else operand


def _summary(results: Results) -> tuple[object, ...]:
    described = repr((finish(results.nodes, ()), results.is_tuple, results[3:]))
    return described, [*map(contents, results.captured)]
