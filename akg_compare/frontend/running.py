"""Runs a function on traced values once, and works out what to try next if that fails."""

from __future__ import annotations

import contextlib
import contextvars
import math
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from akg_compare.errors import DTypeError, Error, TraceError
from akg_compare.frontend import bytecode, effects, origins, outcomes, overlay
from akg_compare.frontend.arguments import Arguments
from akg_compare.frontend.containers import Role, Template, fixed_in, operands_in
from akg_compare.frontend.dispatch.function import Results
from akg_compare.frontend.effects import Snapshot
from akg_compare.frontend.facts import shares_memory
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.reach import Reach, is_array
from akg_compare.frontend.tracing import (
    LARGE,
    Array,
    Facts,
    Hint,
    Retrace,
    RetraceReason,
    Trace,
    UserFunction,
    checksum,
    current_trace,
)
from akg_compare.frontend.values import Traced, plain, traced_in
from akg_compare.interop.kinds import Listed
from akg_compare.ir.nodes import Node, in_order
from akg_compare.ir.ops import Op
from akg_compare.ir.shapes.dims import Shape

# Python's and other libraries' own errors name these when a traced value is the cause.
_OURS = re.compile(r"\b(Traced|Number|Items|Unopened|Table|Either|AnnotatedArray)\b|<traced")
_LEFT_BEHIND = (
    "the function stores a traced value, which has no data, in an object that is not among its "
    "containers; return the value, and store it after the call"
)
_RUNS_AGAIN = (
    "This step needs the function to run again, which would repeat what it has done with {}; "
    "move one of them out of the fused function"
)
_NOT_IN_GRAPH = "the function has an effect outside itself, which a graph cannot; move that out"
_PROBES = frozenset({"getattr", "hasattr"})


class CallForm(NamedTuple):
    """How a call was written. It has no templates if every argument is just an operand."""

    keywords: tuple[str, ...]
    templates: tuple[Template, ...] = ()
    facts: Facts = Facts()


class ImpureError(TraceError):
    """A function that had to be pure has changed something outside itself."""


def split(
    keywords: Sequence[str], arguments: Sequence[PyTree]
) -> tuple[Sequence[PyTree], dict[str, PyTree]]:
    """Return the positional arguments, and the last ones by their keywords."""
    positional = len(arguments) - len(keywords)
    return arguments[:positional], dict(zip(keywords, arguments[positional:], strict=True))


def invoke(function: UserFunction, keywords: Sequence[str], arguments: Sequence[PyTree]) -> PyTree:
    given, named = split(keywords, arguments) if keywords else (arguments, {})
    return function(*given, **named)


def run(
    function: UserFunction,
    call: CallForm,
    nodes: list[Node],
    shapes: Sequence[Shape],
    hints: Collection[Hint],
    must_be_pure: bool = False,
) -> tuple[Results, bool]:
    """Return what a function computes, and whether NumPy made a large array on its way.

    Raises `Retrace` if the function should be run again in another way.
    """
    names = (each.name for each in operands_in(call.templates))
    trace = Trace(dict(zip(nodes, names, strict=True)), shapes, call.facts, hints)
    reach = Reach(function, fixed_in(call.templates))
    if "compares" in reach.traits and call.facts.same is None and not call.facts.is_compiled:
        raise Retrace(RetraceReason.IDENTITY)
    if reach.effect and _is_in_graph(trace):
        raise TraceError(f"{_NOT_IN_GRAPH}{bytecode.place_of(function)}")
    token, before = current_trace.set(trace), Snapshot(reach, RetraceReason.SHARED in hints)
    try:
        results = _results(function, call, trace, reach)
        refusal = _wrong_change(before, trace)
    except (Exception, Retrace) as error:
        current_trace.set(None)
        is_ours = isinstance(error, TraceError | DTypeError) or bool(trace.refusal)
        is_ours |= _is_about_traced(error)
        cause = trace.refusal or trace.failure or error
        shown = _located(cause, error) if is_ours or isinstance(cause, Error) else error
        need = trace.need or (error if isinstance(error, Retrace) else None)
        if not need and (is_ours or not reach.effect):
            need = _untried(trace, call, shown, is_ours)
        is_undone = before.undo() if need or is_ours or before.holds_traced() else False
        # A spec has no call for an effect to belong to.
        if need and is_undone and (call.facts.is_compiled or not reach.effect):
            raise need from None
        if need:
            again = _RUNS_AGAIN.format(reach.effect or "a captured array")
            again = f"{cause}. {again}" if isinstance(cause, Error) else again
            shown = _located(TraceError(again), error)
        if shown is error:
            raise
        raise shown from None
    finally:
        current_trace.reset(token)
        trace.close()
    if must_be_pure and (changed := before.changed()):
        named = origins.of_change(filter(bytecode.is_users, reach.values.values()), changed)
        raise ImpureError(named or f"it changes what it captures{bytecode.place_of(function)}")
    if refusal:
        before.undo()
        raise TraceError(f"{refusal}{bytecode.place_of(function)}")
    is_slow = _has_made_large(results.captured)
    is_worth = is_slow or (results.captured and call.facts.is_compiled)
    if is_worth and RetraceReason.OVERLAY not in hints and not reach.effect and before.undo():
        raise Retrace(RetraceReason.OVERLAY)
    return results, is_slow or RetraceReason.REAL_CAPTURES in hints


def _untried(trace: Trace, call: CallForm, error: BaseException, is_ours: bool) -> Retrace | None:
    """Return what another run might get past an error with."""
    items = [each.name for each in operands_in(call.templates) if each.role is Role.ITEM]
    hints = _hints_for(trace, items) if is_ours else []
    if type(error) is TypeError:
        is_overlaid = RetraceReason.OVERLAY in trace.hints
        # torch's functions take no stand-in for a size, and do not say so.
        hints = [RetraceReason.REAL_SIZES if is_overlaid else RetraceReason.OVERLAY]
    if hints := [each for each in hints if each not in trace.hints]:
        return Retrace(*hints)
    # Without the decorator the items are what they are, so that may still work.
    return Retrace(*((RetraceReason.VALUE, name) for name in items), error=error) if items else None


def _is_about_traced(error: BaseException) -> bool:
    """Say whether Python or another library has refused a traced value."""
    # Outside the trace, such a value has a text.
    text = contextvars.Context().run(str, error)
    return not isinstance(error, Error | Retrace) and bool(_OURS.search(text))


def _is_in_graph(own: Trace) -> bool:
    """torch traces a function several times, and then runs its graph without the function."""
    return own.facts.is_lazy and any(each.name == "torch" for each in own.facts.libraries)


def _wrong_change(before: Snapshot, own: Trace) -> str:
    """Name a change that a kernel, which runs after all of the function, would get wrong."""
    changed = before.changed()
    is_shared = RetraceReason.SHARED in own.hints
    is_read = any(is_shared or shares_memory(n, *own.captured) for n in changed if is_array(n))
    if is_read or any(checksum(array) != old for array, old in own.checksums or ()):
        return "the function writes to an array that it captures and also reads; pass that in"
    if own.overlay:
        own.overlay.close()
    # A debugger may hold on to any value.
    if left := [] if sys.gettrace() else effects.survivors(own):
        nodes, positions = [*own.positions], own.arguments_under(each._node for each in left)
        if all(nodes[at].is_weak for at in positions) and not own.has_real_sizes:
            # They come of sizes and numbers alone, which can be real ones.
            values = ((RetraceReason.VALUE, own.names[at]) for at in positions)
            own.ask(RetraceReason.REAL_SIZES, RetraceReason.REAL_RANGES, *values)
        return _LEFT_BEHIND
    return _NOT_IN_GRAPH if changed and _is_in_graph(own) else ""


def _results(function: UserFunction, call: CallForm, trace: Trace, reach: Reach) -> Results:
    given = Arguments(trace)
    trace.identities = reach.identities
    trace.probes = "handles" in reach.traits or not _PROBES.isdisjoint(reach.names)
    if RetraceReason.OVERLAY in trace.hints or overlay.is_needed(reach):
        trace.overlay = overlay.Overlay(trace)
        function = trace.overlay(function)
    trace.checksums = [] if "writes" in reach.traits else None
    arguments = [*map(given.of, call.templates)]
    arguments = [*map(trace.overlay.if_cupys, arguments)] if trace.overlay else arguments
    if trace.identities & {"True", "False"} and not trace.facts.is_compiled:
        for each in traced_in(arguments, 1):
            if type(each) is Traced and each._node.dtype == "weak_bool":
                plain(each)
    with _noting_errors(trace) if "handles" in reach.traits else contextlib.nullcontext():
        returned = invoke(function, call.keywords, arguments)
    if missed := trace.need or trace.failure:
        raise missed
    return outcomes.results_of(trace, returned, given.containers)


@contextlib.contextmanager
def _noting_errors(own: Trace) -> Iterator[None]:
    """Note another library's error that a traced value causes, before the function can catch it."""

    def hear(frame: FrameType, event: str, raised: Any) -> Any:
        if event == "exception" and _is_about_traced(raised[1]):
            own.failure = own.failure or raised[1]
        frame.f_trace_lines = False
        return hear if bytecode.is_users_frame(frame) else None

    if sys.gettrace():
        yield
        return
    sys.settrace(hear)
    try:
        yield
    finally:
        sys.settrace(None)


def _hints_for(trace: Trace, items: list[str]) -> list[Hint]:
    """Return what might help. A step on scalars, items or captures alone can run in NumPy."""
    nodes = [*trace.positions][: len(trace.storages)]
    if RetraceReason.OVERLAY not in trace.hints:
        return [RetraceReason.OVERLAY]
    if trace.has_written_to_capture:
        return [RetraceReason.BUFFERS]
    under = trace.arguments_under(trace.suspects)
    own = [trace.names[at] for at in under if at < len(nodes)]
    if any(at < len(nodes) and nodes[at].rank and trace.names[at] not in items for at in under):
        return []
    found: list[Hint] = [(RetraceReason.VALUE, name) for name in own]
    captured = (trace.captured[at - len(nodes)] for at in under if at >= len(nodes))
    if any(math.prod(each.shape) >= LARGE for each in captured):
        found.append(RetraceReason.REAL_CAPTURES)
    if not trace.suspects or any(node.op is Op.BLANK for node in in_order(trace.suspects)):
        found.append(RetraceReason.REAL_RANGES)
    return found


def _located(refusal: BaseException, error: BaseException) -> Exception:
    """Return an error that names the user's own line."""
    frames = traceback.walk_tb(error.__traceback__)
    users = [(n.f_code.co_filename, line) for n, line in frames if bytecode.is_users_frame(n)]
    # A line of the user's own files says more than one of an installed package.
    lines = [(file, line) for file, line in users if "-packages" not in file] or users
    if not isinstance(refusal, Error):
        fix = "do that step before or after the call, outside the fused function"
        refusal = TraceError(f"this cannot take a traced value ({refusal}); {fix}")
    where = bytecode.place(*lines[-1]) if lines else ""
    if isinstance(refusal, np.exceptions.AxisError):
        # Its text is made from its fields.
        refusal.add_note(where.lstrip("\n"))
        return refusal
    return type(refusal)(f"{refusal}{where}").with_traceback(error.__traceback__)


def _has_made_large(captured: Sequence[Array]) -> bool:
    """Say whether a large array that the trace took was held by nothing else, and so is new."""

    def holders(arrays: list[Array], at: int) -> int:
        return sys.getrefcount(arrays[at])

    alone = holders([np.empty(0)], 0)
    for at in range(len(captured)):
        if isinstance(captured[at], np.ndarray) and type(captured[at]) is not Listed:
            chain = [captured[at]]
            while isinstance(chain[-1].base, np.ndarray):
                chain.append(chain[-1].base)
            is_own = chain[-1].base is None and chain[-1].size >= LARGE
            if is_own and all(holders(chain, n) <= alone + 1 for n in range(len(chain))):
                return True
    return False
