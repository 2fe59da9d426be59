"""The ragged group: small calls whose shapes keep changing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import timing
from benchmarks.contest import announce
from benchmarks.results import ALLOCATING, FAILED, NUMPY, Goal, Group, Result, Settings, ratio

_SECONDS = 2.0
_FUNCTIONS = {ALLOCATING: ac.less, NUMPY: np.less}
Pairs = list[tuple[np.ndarray, np.ndarray]]


def run(settings: Settings) -> Group:
    rows: dict[str, tuple[Callable[[Pairs, float], dict[str, float]], range, range, float]] = {
        "399 shapes in turn, with a row": (_in_turn, range(2, 21), range(2, 23), 2.0),
        "10,000 shapes in turn, with a row": (_in_turn, range(2, 102), range(2, 102), 2.0),
        "a shape never seen before": (_once_each, range(102, 132), range(2, 42), 10.0),
    }
    results = []
    for name, (measure, heights, widths, bound) in rows.items():
        if settings.wants_row(name):
            announce(name)
            pairs = _pairs(heights, widths)
            result = Result(name, measure(pairs, settings.seconds or _SECONDS))
            if not all(np.array_equal(ac.less(*pair), np.less(*pair)) for pair in pairs):
                result.drop(ALLOCATING, FAILED, "wrong result")
            cost = ratio(result.ours, result.times[NUMPY])
            result.goals.append(Goal("x NumPy's time", cost, bound, at_most=True))
            results.append(result)
    notes = ["Times are means for one call."] if results else []
    return Group("ragged", [NUMPY], results, notes=notes)


def _pairs(heights: range, widths: range) -> Pairs:
    values = np.random.default_rng(0).random(heights[-1] * widths[-1] + 1, np.float32)
    shapes = itertools.product(heights, widths)
    return [(values[1 : 1 + n * m].reshape(n, m), values[:m]) for n, m in shapes]


def _each(function: Callable[..., Any], pairs: Pairs) -> None:
    for matrix, row in pairs:
        function(matrix, row)


def _in_turn(pairs: Pairs, seconds: float) -> dict[str, float]:
    _each(ac.less, pairs)
    calls = {name: partial(_each, function, pairs) for name, function in _FUNCTIONS.items()}
    times = timing.interleave({n: timing.bursts(c, seconds) for n, c in calls.items()}, seconds)
    return {name: total / len(pairs) for name, total in times.items()}


def _once_each(pairs: Pairs, seconds: float) -> dict[str, float]:
    # This loads the kernel. Any planning that the other shapes need is timed.
    ac.less(*_pairs(range(3, 4), range(5, 6))[0])
    return {
        name: timing.wall_clock(partial(_each, function, pairs), 1) / len(pairs)
        for name, function in _FUNCTIONS.items()
    }
