"""The tuning group: what the tuner makes of another processor's defaults, and how near the best."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

import akg_compare as ac
from benchmarks import exhaustive, machine, timing
from benchmarks.contest import announce
from benchmarks.operands import draw
from benchmarks.results import ALLOCATING, FAILED, Goal, Group, Result, Settings, ratio
from benchmarks.rows import COMPARISONS, FUSED, Row
from benchmarks.throughput import select

_SECONDS = 4.0
_FOREIGN, _OWN = "other defaults", "own defaults"
_TITLES = (
    "greater float32 with a column",
    "less_equal float32 with a transposed view",
    "add float32",
)
_MACHINE = "tune --machine"


def run(settings: Settings) -> Group:
    is_intel = machine.proc_fields("/proc/cpuinfo").get("vendor_id") == "GenuineIntel"
    other = "zen" if is_intel else "skylake"
    rows = select((row for row in COMPARISONS + FUSED if row.title in _TITLES), settings)
    results = [_tuned(row, other, settings) for row in rows]
    group = Group("tuning", [_FOREIGN, _OWN, exhaustive.BEST], results)
    for space in (each for each in exhaustive.SPACES if settings.wants_row(each.name)):
        announce(space.name)
        with _untuned(other), exhaustive.Prebuilt(space) as bench:
            group.results.append(exhaustive.measure(bench, _FOREIGN))
    if settings.wants_row(_MACHINE):
        announce(_MACHINE)
        with _untuned(other):
            start, found = time.perf_counter(), ac.tune_machine()
            taken = time.perf_counter() - start
        result = Result(_MACHINE, {ALLOCATING: found.best_seconds, _FOREIGN: found.default_seconds})
        result.notes.append(f"it took {taken:.0f} s and changed {_changes(found)}")
        result.goals += [Goal("x other defaults", found.speedup, 1.03), Goal("s", taken, 300, True)]
        group.results.append(result)
    if group.results:
        group.notes.append(f"The other defaults are those of {other}.")
    return group


@contextmanager
def _untuned(processor: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as home:
        variables = {"AKG_COMPARE_HOME": home, "AKG_COMPARE_PROCESSOR": processor}
        with mock.patch.dict(os.environ, variables):
            yield


def _tuned(row: Row, other: str, settings: Settings) -> Result:
    announce(row.name)
    operands, seconds = draw(row.operands), settings.seconds or _SECONDS
    out = np.empty_like(expected := row.expected(operands))
    with _untuned(""):
        kernels = {_OWN: ac.compile(row.ours, *operands)}
    with _untuned(other):
        kernels[_FOREIGN] = ac.compile(row.ours, *operands)
        start, found = time.perf_counter(), ac.tune(row.ours, *operands, out=out)
        taken = time.perf_counter() - start
        kernels[ALLOCATING] = ac.compile(row.ours, *operands)
    calls = {name: partial(kernel, *operands, out=out) for name, kernel in kernels.items()}
    result = Result(row.name)
    result.times = timing.interleave(
        {n: timing.bursts(c, seconds) for n, c in calls.items()}, seconds
    )
    if not np.array_equal(kernels[ALLOCATING](*operands), expected):
        result.drop(ALLOCATING, FAILED, "wrong result")
    agreement = ratio(found.default_seconds, result.times[_FOREIGN])
    result.goals.append(Goal("x other defaults", result.speedup(_FOREIGN), 1.03))
    result.notes.append(f"{found.trials} trials took {taken:.0f} s and changed {_changes(found)}")
    result.notes.append(f"the tuner's baseline was {agreement:.2f} times the stopwatch's")
    return result


def _changes(found: ac.TuneResult) -> str:
    changed = found.best_choices.items() - found.default_choices.items()
    return ", ".join(f"{name}={value}" for name, value in sorted(changed)) or "nothing"
