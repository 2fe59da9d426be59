"""Measure one row: check every contender against NumPy, then time the right ones together."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks import memory, timing
from benchmarks.bandwidth import Probe
from benchmarks.checks import matches
from benchmarks.operands import draw
from benchmarks.results import (
    ALLOCATING,
    FAILED,
    MISSING,
    NOT_APPLICABLE,
    NUMPY,
    OUT,
    Goal,
    Result,
    ratio,
)
from benchmarks.rows import Row
from benchmarks.timing import Call

_EARLY_EXIT_GOAL, _COLUMNS_GOAL = 200, 1.2


@dataclass
class Case:
    """A row with its data."""

    row: Row
    operands: list[Any]
    expected: Any
    # An output for our `out=`, and contents for it that are wrong in every element.
    out: Any = None
    wrong: Any = None
    # For a row that exits early: operands with no mismatch.
    matching: list[Any] | None = None

    @classmethod
    def on_host(cls, row: Row) -> Case:
        """Return the row with NumPy data."""
        operands = draw(row.operands)
        case = cls(row, operands, row.expected(operands))
        if row.takes_out:
            case.out, case.wrong = np.empty_like(case.expected), case.expected == 0
        if row.exits_early:
            case.matching = [operands[0], operands[0].copy()]
        return case

    @property
    def traffic(self) -> int:
        """Return the bytes that must be read and written."""
        return sum(array.nbytes for array in self.row.arrays) + getattr(self.expected, "nbytes", 0)


@dataclass(frozen=True)
class Peer:
    """Another library. `forms` gives its ways to compute a case; the fastest right one counts."""

    module: str
    forms: Callable[[Case], Iterable[Call]]


def measure(
    case: Case,
    peers: Mapping[str, Peer],
    seconds: float,
    probe: Probe | None = None,
    *,
    with_memory: bool = False,
    clock: timing.Clock = timing.wall_clock,
) -> Result:
    """Return the row's times, and the goal of a row that exits early or reads columns."""
    result = Result(case.row.name)
    announce(result.name)
    forms = _our_forms(case, result)
    for name, peer in peers.items():
        forms[name] = _peer_forms(case, result, name, peer)
    calls = {(name, i): call for name in forms for i, call in enumerate(forms[name])}

    if probe and case.row.limit_goal:
        calls["probe", 0] = probe.call
    if case.matching and not result.failed:
        calls["full pass", 0] = partial(case.row.ours, *case.matching)
        if not matches(calls["full pass", 0](), True, ours=True):
            result.drop(ALLOCATING, FAILED, "wrong result with no mismatch")
    if any(each.layout == "column" for each in case.row.arrays):
        dense = [x.copy() if isinstance(x, np.ndarray) else x for x in case.operands]
        calls["contiguous", 0] = partial(case.row.ours, *dense)
        calls["contiguous", 0]()
    samplers = {key: timing.bursts(call, seconds, clock) for key, call in calls.items()}
    medians = timing.interleave(samplers, seconds)

    for name, listed in forms.items():
        if listed and name not in result.absent:
            result.times[name] = min(medians[name, i] for i in range(len(listed)))
    if probe and case.row.limit_goal:
        result.bandwidth = probe.nbytes / medians["probe", 0]
        result.limit = case.traffic / result.bandwidth
    if case.matching:
        saving = ratio(medians.get(("full pass", 0)), result.ours)
        result.goals.append(Goal("x full pass", saving, _EARLY_EXIT_GOAL))
    if ("contiguous", 0) in medians:
        cost = ratio(result.ours, medians["contiguous", 0])
        result.goals.append(Goal("x contiguous", cost, _COLUMNS_GOAL, at_most=True))
    if with_memory:
        for name in (ALLOCATING, NUMPY):
            if (listed := forms.get(name)) and (extra := memory.extra_bytes(listed[0])) is not None:
                result.extra_bytes[name] = extra
    return result


def announce(name: str) -> None:
    """Show progress apart from the report."""
    print(f"timing {name}", file=sys.stderr, flush=True)


def _our_forms(case: Case, result: Result) -> dict[str, list[Call]]:
    calls = {ALLOCATING: partial(case.row.ours, *case.operands)}
    if case.out is not None:
        calls[OUT] = partial(case.row.ours, *case.operands, out=case.out)
        case.out[...] = case.wrong
    forms: dict[str, list[Call]] = {}
    for name, call in calls.items():
        fault = _fault(case, call, ours=True)
        if not fault and name == OUT and not matches(case.out, case.expected, ours=True):
            fault = "out was not written"
        if fault:
            result.drop(name, FAILED, fault)
        forms[name] = [] if fault else [call]
    return forms


def _peer_forms(case: Case, result: Result, name: str, peer: Peer) -> list[Call]:
    if find_spec(peer.module) is None:
        result.absent[name] = MISSING
        return []
    try:
        calls = list(peer.forms(case))
    except Exception as error:
        result.drop(name, NOT_APPLICABLE, error)
        return []
    faults = [_fault(case, call, ours=False) for call in calls]
    right = [call for call, fault in zip(calls, faults, strict=True) if not fault]
    if not right:
        result.drop(name, NOT_APPLICABLE, (faults and faults[0]) or "cannot express the row")
    return right


def _fault(case: Case, call: Call, *, ours: bool) -> str | Exception | None:
    try:
        return None if matches(call(), case.expected, ours=ours) else "wrong result"
    except Exception as error:
        # The traceback would keep the operands of the failed call alive.
        return error.with_traceback(None)
