"""Rows of the tuning group: the tuner's winner, against the best of timing every candidate."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import akg_compare as ac
from akg_compare.compiler.tuning import problems, search
from akg_compare.compiler.tuning.bench import Bench, Built
from akg_compare.compiler.tuning.optimizer import Chosen
from akg_compare.frontend import signatures
from akg_compare.interop.kinds import view_of
from akg_compare.ir.plan.calls import plan
from akg_compare.runtime import processors, targets
from benchmarks.results import ALLOCATING, Goal, Result

BEST = "exhaustive"
TRIALS, SEEDS = 32, (0, 1, 2)
# Each library is first timed for this long, which is half of a trial.
_FIRST_NANOSECONDS = 30_000_000
# How many of the leaders are timed again, and how many times, in two heats.
_HEATS = (16, 3), (4, 9)
_FINAL_ROUNDS = 15


class Space(NamedTuple):
    """A call, and the choices of its last pass that vary. With none named, all of them do."""

    name: str
    function: Callable[..., object]
    operands: Callable[[], tuple[object, ...]]
    varied: tuple[str, ...] = ()


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


SPACES = [
    Space(
        "exhaustive: less with a transposed view, 1000 x 1500",
        ac.less,
        lambda: (_floats(1000, 1500), _floats(1500, 1000).T),
        ("rows", "run", "columns_first", "columns_ahead"),
    ),
    Space(
        "exhaustive: count in a range, 1Mi",
        lambda x, low, high: ac.count((x >= low) & (x < high)),
        lambda: (_floats(1 << 20), 0.25, 0.75),
        ("lanes", "unroll", "prefetch", "run"),
    ),
    Space(
        "exhaustive: filter's copy, a tenth of 1Mi",
        lambda x: ac.filter(x, x < 0.1),
        lambda: (_floats(1 << 20),),
    ),
]


class Prebuilt(Bench):
    """The tuner's bench, held to one space. It builds each candidate once."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        operands = space.operands()
        call = signatures.trace(space.function, operands, {})
        self.job = problems.jobs(call, plan(call.program, [*map(view_of, operands)]), False)[-1]
        self.space, self.target = space, processors.fitted(targets.host())
        self.libraries: dict[str, bytes] = {}

    def choices(self, job: problems.Job, target: targets.Target) -> tuple[Chosen, dict]:
        default, offered = super().choices(job, target)
        varied = self.space.varied or offered
        return default, {n: offered[n] if n in varied else [v] for n, v in default.items()}

    def build(self, requests: Sequence[tuple]) -> list[Built]:
        new = super().build([each for each in requests if str(each[2]) not in self.libraries])
        self.libraries |= {str(each.choices): each.library for each in new}
        return [Built(job, chosen, self.libraries[str(chosen)]) for job, _, chosen in requests]

    def built(self, *chosen: Chosen) -> list[Built]:
        return self.build([(self.job, self.target, each) for each in chosen])

    def build_all(self) -> list[Built]:
        _, offered = self.choices(self.job, self.target)
        every = itertools.product(*offered.values())
        return self.built(*(dict(zip(offered, each, strict=True)) for each in every))


def measure(bench: Prebuilt, foreign: str) -> Result:
    """Time each distinct library, run the tuner with each seed, and then time those in turns."""
    every, start = bench.build_all(), time.perf_counter()
    distinct = list({each.library: each for each in every}.values())
    timed = bench.job.problems[0]
    (numbers := timed.numbers.copy())[1] = _FIRST_NANOSECONDS
    brief = bench.job._replace(problems=[timed._replace(numbers=numbers)])
    leaders = sorted(distinct, key=lambda each: bench.seconds(each._replace(job=brief)))
    for count, rounds in _HEATS:
        seconds = _medians(bench, leaders[:count], rounds)
        leaders = sorted(leaders[:count], key=lambda each: seconds[each.library])
    taken, request = time.perf_counter() - start, (bench, bench.job, bench.target, TRIALS, np.inf)
    found = [search.search(*request, seed, {}, lambda _: None) for seed in SEEDS]
    default, *winners = bench.built(found[0].default, *(each.best for each in found))
    seconds = _medians(bench, [leaders[0], default, *winners], _FINAL_ROUNDS)
    best, own = seconds[leaders[0].library], [seconds[each.library] for each in winners]
    times = {ALLOCATING: max(own), foreign: seconds[default.library], BEST: best}
    result = Result(bench.space.name, times)
    result.goals.append(Goal("x the best's time", max(own) / best, 1.03, at_most=True))
    result.notes.append(
        f"{len(every)} settings of {', '.join(bench.space.varied) or 'all its choices'} make "
        f"{len(distinct)} libraries, which took {taken:.0f} s to time"
    )
    ratios = ", ".join(f"{each / best:.3f}" for each in own)
    result.notes.append(f"the winners of {TRIALS} trials, by seed, take {ratios} times the best's")
    return result


def _medians(bench: Bench, built: Sequence[Built], rounds: int) -> dict[bytes, float]:
    distinct = {each.library: each for each in built}
    times = search.interleaved(bench.seconds, [*distinct.values()], rounds)
    return dict(zip(distinct, map(statistics.median, times), strict=True))
