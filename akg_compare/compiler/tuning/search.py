"""The searches, in a worker: try candidates, keep those that are right, and confirm the winner."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from akg_compare.compiler.tuning.bench import Bench, Built, Tracker
from akg_compare.compiler.tuning.evolution import Chosen, Evolution, default_choices
from akg_compare.compiler.tuning.problems import Job
from akg_compare.errors import TargetError
from akg_compare.runtime import processors
from akg_compare.runtime.targets import Target

# The cost model learns between batches.
_BATCH = 4
T = TypeVar("T")
# The first six fields of a `TuneResult`.
Found = tuple[float, float, Chosen, Chosen, int, int]

_FINALISTS, _FINAL_ROUNDS = 4, 3
# By chance alone, a schedule no faster than the default wins this often 2% of the time.
_PAIRED_RUNS, _WINS_NEEDED, _LEAST_GAIN = 9, 8, 1.03


def search(
    job: Job,
    target: Target,
    most_trials: int,
    deadline: float,
    seed: int,
    known: Chosen,
    tracker: Tracker | None,
    advance: Callable[[int], None],
) -> Found:
    """Search a step's schedule. `known` holds an earlier record's choices, to try again.

    Only a confirmed winner is the best.
    """
    choices = default_choices(job.step.signature, target)
    default, evolution = choices.taken, Evolution(job.step.signature, target, seed)
    earlier = default | {n: v for n, v in known.items() if v in choices.offered.get(n, ())}
    batch, trials = [default, *[earlier] * (earlier != default)], 0
    right: list[tuple[float, Built]] = []
    with contextlib.closing(Bench(tracker)) as bench:
        while batch:
            built = bench.build([(job, target, each) for each in batch])
            for candidate, outcome in zip(built, bench.run(built, together=True), strict=True):
                if not trials:
                    expected = outcome
                if expected.error:
                    raise TargetError(f"the default schedule could not be tried: {expected.error}")
                is_right, trials = outcome.answers == expected.answers, trials + 1
                right += [(outcome.seconds, candidate)] * is_right
                evolution.tell(candidate.choices, outcome.seconds if is_right else math.inf)
                advance(1)
            room = min(max(_BATCH, bench.devices), most_trials - trials)
            batch = evolution.propose(room) if room > 0 and time.monotonic() < deadline else []
        ranked = [candidate for _, candidate in sorted(right[1:], key=lambda each: each[0])]
        best, *seconds = winner(bench.seconds, right[0][1], ranked)
    return seconds[0], seconds[1], default, best.choices, trials, trials - len(right)


class _OutOfTimeError(Exception):
    pass


def fit(
    jobs: Sequence[Job], target: Target, deadline: float, advance: Callable[[int], None]
) -> Found:
    """Fit each default in turn, to the kernels that it changes. Times are geometric means."""
    with contextlib.closing(Bench(None)) as bench:
        fitting = _Fitting(bench, jobs, target, deadline)
        with contextlib.suppress(_OutOfTimeError):
            for name, values in processors.OFFERED[target.kind].items():
                fitting.improve(name, values)
                advance(1)
    seconds = statistics.geometric_mean(each.seconds for each in fitting.expected)
    counts = fitting.trials, fitting.failures
    return seconds, seconds / fitting.gain, dict(target.defaults), fitting.best, *counts


class _Fitting:
    def __init__(self, bench: Bench, jobs: Sequence[Job], target: Target, deadline: float) -> None:
        self._bench, self._jobs, self._target, self._deadline = bench, jobs, target, deadline
        self.best, self.gain, self.trials, self.failures = dict(target.defaults), 1.0, 1, 0
        self._kernels = bench.build(self._requests(self.best))
        self.expected = list(bench.run(self._kernels))
        if error := next((each.error for each in self.expected if each.error), None):
            raise TargetError(f"the default schedule could not be tried: {error}")

    def improve(self, name: str, values: Sequence[int]) -> None:
        """Keep another value of one default, if the kernels that it changes are then faster."""
        alternatives = {}
        for value in (each for each in values if each != self.best[name]):
            requests = enumerate(self._requests(self.best | {name: value}))
            changed = {n: each for n, each in requests if each[2] != self._kernels[n].choices}
            self._check_time()
            built = dict(zip(changed, self._bench.build(list(changed.values())), strict=True))
            outcomes = dict(zip(built, self._bench.run(list(built.values())), strict=True))
            is_right = all(each.answers == self.expected[n].answers for n, each in outcomes.items())
            self.trials, self.failures = self.trials + 1, self.failures + (not is_right)
            if built and is_right:
                alternatives[value] = built
        places = sorted({place for built in alternatives.values() for place in built})

        def seconds(value: int) -> float:
            kernels = (alternatives.get(value, {}).get(n, self._kernels[n]) for n in places)
            return math.prod(map(self._seconds, kernels)) ** (1 / len(places))

        if alternatives:
            self.best[name], before, after = winner(seconds, self.best[name], list(alternatives))
            self.gain *= (before / after) ** (len(places) / len(self._jobs))
            for place, kernel in alternatives.get(self.best[name], {}).items():
                self._kernels[place] = kernel

    def _requests(self, defaults: Chosen) -> list[tuple[Job, Target, Chosen]]:
        target = self._target._replace(defaults=tuple(defaults.items()))
        return [
            (job, target, default_choices(job.step.signature, target).taken) for job in self._jobs
        ]

    def _seconds(self, kernel: Built) -> float:
        self._check_time()
        return self._bench.seconds(kernel)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError


def winner(timer: Callable[[T], float], default: T, ranked: Sequence[T]) -> tuple[T, float, float]:
    """Return the best, the default's seconds and the best's, all timed afresh and in turns.

    The lowest of many timings is partly luck, so `ranked` only names the finalists.
    """
    finalists = [*ranked[:_FINALISTS], default]
    *medians, usual = map(statistics.median, _interleaved(timer, finalists, _FINAL_ROUNDS))
    if min(medians, default=math.inf) >= usual:
        return default, usual, usual
    challenger = finalists[medians.index(min(medians))]
    theirs, own = _interleaved(timer, [default, challenger], _PAIRED_RUNS)
    usual, best = statistics.median(theirs), statistics.median(own)
    wins = sum(mine < other for mine, other in zip(own, theirs, strict=True))
    is_confirmed = wins >= _WINS_NEEDED and best * _LEAST_GAIN < usual < math.inf
    return (challenger, usual, best) if is_confirmed else (default, usual, usual)


def _interleaved(
    timer: Callable[[T], float], candidates: Sequence[T], rounds: int
) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in candidates]
    for turn in range(rounds):
        for place in range(len(candidates))[:: -1 if turn % 2 else 1]:
            times[place].append(timer(candidates[place]))
    return times
