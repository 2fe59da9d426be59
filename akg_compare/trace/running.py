"""Runs a function on traced values once, and works out what to try next if that fails."""

from __future__ import annotations

import linecache
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.dispatch.function import Results
from akg_compare.errors import DTypeError, Error, FusionWarning, TraceError
from akg_compare.interop.kinds import Listed
from akg_compare.ir.nodes import Node, in_order
from akg_compare.ir.ops import Op
from akg_compare.shapes.dims import Shape
from akg_compare.trace import bytecode, outcomes, overlay
from akg_compare.trace.arguments import Arguments
from akg_compare.trace.captures import is_constant
from akg_compare.trace.containers import Role, Template, operands_in
from akg_compare.trace.tracing import LARGE, Facts, Lesson, Needs, Trace, current_trace
from akg_compare.trace.values import Traced, has_traced, plain, traced_in

# Python's and other libraries' own errors name these when a traced value is the cause.
_OURS = re.compile(r"\b(Traced|Number|Items|Unopened|Table|_TensorDType)\b|<traced")
_LEFT_BEHIND = (
    "a fused function has left a traced value, which has no data, in the {} that it was given; "
    "return the value, or pass a dict, a list or a dataclass"
)
_NOT_THE_USERS = ("akg_compare", "numpy", "torch", "jax")


class Call(NamedTuple):
    """How a call was written. It has no templates if every argument is just an operand."""

    keywords: tuple[str, ...]
    templates: tuple[Template, ...] = ()
    facts: Facts = Facts()


def invoke(function: Callable[..., Any], keywords: Sequence[str], arguments: Sequence[Any]) -> Any:
    positional = len(arguments) - len(keywords)
    named = dict(zip(keywords, arguments[positional:], strict=True))
    return function(*arguments[:positional], **named)


def run(
    function: Callable[..., Any],
    call: Call,
    nodes: list[Node],
    shapes: Sequence[Shape],
    learnt: Collection[tuple[Any, ...]],
) -> tuple[Results, bool]:
    """Return what a function computes, and whether NumPy made a large array on its way.

    Raises `Needs` if the function should be run again in another way.
    """
    operands = [*operands_in(call.templates)]
    trace = Trace(
        {n: each.name for n, each in zip(nodes, operands, strict=True)}, shapes, call.facts
    )
    token = current_trace.set(trace)
    try:
        results = _results(function, call, Arguments(trace, nodes), trace, learnt)
    except Exception as error:
        is_foreign = not isinstance(error, Error) and bool(_OURS.search(str(error)))
        is_ours = is_foreign or isinstance(error, TraceError | DTypeError) or bool(trace.refusal)
        shown = _located(trace.refusal or error, error) if is_ours else error
        pinned = [each.name for each in operands if each.role is Role.ITEM]
        lessons = _lessons(trace, nodes, pinned) if is_ours else []
        if trace.need or (lessons := [each for each in lessons if each not in learnt]):
            raise trace.need or Needs(*lessons) from None
        if pinned:
            # Without the decorator the items are what they are, so that may still work.
            raise Needs(*((Lesson.VALUE, name) for name in pinned), error=shown) from None
        if shown is error:
            raise
        raise shown from None
    finally:
        current_trace.reset(token)
        trace.close()
    if trace.need:
        raise trace.need
    is_slow = _has_made_large(results.captured)
    if (is_slow or (results.captured and call.facts.is_compiled)) and (
        Lesson.OVERLAY,
    ) not in learnt:
        raise Needs((Lesson.OVERLAY,))
    return results, is_slow or trace.has_real_captures


def _results(
    function: Any, call: Call, given: Arguments, trace: Trace, learnt: Collection[tuple[Any, ...]]
) -> Results:
    reach = bytecode.reach(function)
    trace.identities = reach.identities
    if (Lesson.OVERLAY,) in learnt or overlay.is_needed(reach):
        trace.overlay = overlay.Overlay(trace, learnt)
        function = trace.overlay(function)
    trace.has_real_captures = (Lesson.REAL_CAPTURES,) in learnt
    arguments = [*map(given.of, call.templates)]
    if trace.identities & {"True", "False"} and not trace.facts.is_compiled:
        for each in traced_in(arguments, 1):
            if type(each) is Traced and each._node.is_weak and each._node.dtype == "weak_bool":
                plain(each)
    returned = invoke(function, call.keywords, arguments)
    for each in given.fixed:
        held = each if isinstance(each, dict | list) else getattr(each, "__dict__", None)
        if not is_constant(each) and has_traced(held):
            warnings.warn(_LEFT_BEHIND.format(type(each).__name__), FusionWarning, stacklevel=1)
    return outcomes.results_of(trace, returned, given.containers)


def _lessons(trace: Trace, nodes: list[Node], items: list[str]) -> list[tuple[Any, ...]]:
    """Return what might help. A step on scalars, items or captures alone can run in NumPy."""
    if not trace.is_overlaid:
        return [(Lesson.OVERLAY,)]
    if trace.has_written_to_capture:
        return [(Lesson.BUFFERS,)]
    under = trace.arguments_under(trace.suspects)
    own = [trace.names[at] for at in under if at < len(nodes)]
    if any(at < len(nodes) and nodes[at].rank and trace.names[at] not in items for at in under):
        return []
    found: list[tuple[Any, ...]] = [(Lesson.VALUE, name) for name in own]
    if any(
        at >= len(nodes) and math.prod(trace.captured[at - len(nodes)].shape) >= LARGE
        for at in under
    ):
        found.append((Lesson.REAL_CAPTURES,))
    if not trace.suspects or any(node.op is Op.BLANK for node in in_order(trace.suspects)):
        found.append((Lesson.REAL_RANGES,))
    return found


def _located(refusal: Exception, error: Exception) -> Exception:
    """Return an error that names the user's own line."""
    frames = [*traceback.walk_tb(error.__traceback__)]
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    users = [at for at, package in enumerate(packages) if package not in _NOT_THE_USERS]
    if not users:
        return refusal
    installed = [at for at in users if "-packages" not in frames[at][0].f_code.co_filename]
    frame, line = frames[(installed or users)[-1]]
    file = frame.f_code.co_filename
    where = f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
    if not isinstance(refusal, Error):
        fix = "do that step before or after the call, outside the fused function"
        refusal = TraceError(f"this cannot take a traced value ({refusal}); {fix}")
    return type(refusal)(f"{refusal}{where}").with_traceback(error.__traceback__)


def _has_made_large(captured: Sequence[Any]) -> bool:
    """Say whether a large array that the trace took was held by nothing else, and so is new."""

    def holders(arrays: list[Any], at: int) -> int:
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
