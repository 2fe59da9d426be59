"""The searches: try candidates, keep those that are right, and confirm the winner."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from akg_compare.compiler.tuning.bench import Bench, Built
from akg_compare.compiler.tuning.optimizer import Chosen, Optimizer
from akg_compare.compiler.tuning.problems import Job
from akg_compare.errors import TargetError
from akg_compare.runtime import processors
from akg_compare.runtime.targets import Target

# The model learns between batches.
_BATCH = 4
T = TypeVar("T")

# The finalists are timed this many times more, and after that the faster half, down to one.
_FINALISTS, _FINAL_ROUNDS = 4, 3
# The paired timings and the wins that confirm a gain. The second test is for a gain that the first
# left in doubt. By chance alone, a schedule no faster than the default passes 3% of the time.
_TESTS = (9, 8), (27, 20)
# A machine's defaults need more, since they also reach calls that were not timed.
_LEAST_GAIN, _LEAST_FITTED_GAIN = 1.01, 1.03


class Found(NamedTuple):
    """The fields of a `TuneResult`, for one search."""

    default_seconds: float
    best_seconds: float
    default: Chosen
    best: Chosen
    trials: int
    failures: int
    reason: str


class Verdict(NamedTuple, Generic[T]):
    """The best, the default's seconds and the best's, and why the default stands if it does."""

    best: T
    default_seconds: float
    best_seconds: float
    reason: str = ""


def search(
    bench: Bench,
    job: Job,
    target: Target,
    most_trials: int,
    deadline: float,
    seed: int,
    known: Chosen,
    advance: Callable[[int], None],
) -> Found:
    """Search a step's schedule. `known` holds an earlier record's choices, to try again.

    Only a confirmed winner is the best.
    """
    default, offered = bench.choices(job, target)
    optimizer = Optimizer(offered, default, seed)
    earlier = default | {n: v for n, v in known.items() if v in offered.get(n, ())}
    batch, trials = [default, *[earlier] * (earlier != default)], 0
    right: dict[str, Built] = {}
    while batch:
        built = bench.build([(job, target, each) for each in batch])
        for candidate, outcome in zip(built, bench.run(built), strict=True):
            if not trials:
                expected = outcome
            if expected.error:
                raise TargetError(f"the default schedule could not be tried: {expected.error}")
            is_right, trials = not outcome.error and outcome.answers == expected.answers, trials + 1
            right |= {str(candidate.choices): candidate} if is_right else {}
            optimizer.tell(candidate.choices, outcome.seconds if is_right else math.inf)
            advance(1)
        size = max(_BATCH, bench.devices)
        room = min(size - trials % size, most_trials - trials)
        batch = optimizer.propose(room) if room > 0 and time.monotonic() < deadline else []
    failures, usual = trials - len(right), right.pop(str(default))
    ranked = [right[str(each)] for each in optimizer.ranked() if str(each) in right]
    if not ranked:
        reason = "its schedule has no other choices"
        if failures:
            reason = "every other candidate crashed, hung or gave a wrong answer"
        elif any(len(values) > 1 for values in offered.values()):
            reason = "no other candidate was tried; allow more trials or seconds"
        return Found(expected.seconds, expected.seconds, default, default, trials, failures, reason)
    best, before, after, reason = winner(bench.seconds, usual, ranked)
    return Found(before, after, default, best.choices, trials, failures, reason)


class _OutOfTimeError(Exception):
    pass


def fit(
    bench: Bench,
    jobs: Sequence[Job],
    target: Target,
    deadline: float,
    advance: Callable[[int], None],
) -> Found:
    """Fit each default in turn, to the kernels that it changes. Times are geometric means."""
    fitting, default = _Fitting(bench, jobs, target, deadline), dict(target.defaults)
    reason = f"no other value of any number was confirmed to be {_LEAST_FITTED_GAIN - 1:.0%} faster"
    try:
        for name, values in processors.OFFERED[target.kind].items():
            fitting.improve(name, values)
            advance(1)
    except _OutOfTimeError:
        reason = f"the time ran out at {name}, before any gain was confirmed; allow more seconds"
    seconds = statistics.geometric_mean(each.seconds for each in fitting.expected)
    counts, reason = (fitting.trials, fitting.failures), reason * (fitting.best == default)
    return Found(seconds, seconds / fitting.gain, default, fitting.best, *counts, reason)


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
            verdict = winner(seconds, self.best[name], [*alternatives], _LEAST_FITTED_GAIN)
            self.best[name], before, after, _ = verdict
            self.gain *= (before / after) ** (len(places) / len(self._jobs))
            for place, kernel in alternatives.get(self.best[name], {}).items():
                self._kernels[place] = kernel

    def _requests(self, defaults: Chosen) -> list[tuple[Job, Target, Chosen]]:
        target = self._target._replace(defaults=tuple(defaults.items()))
        return [(job, target, self._bench.choices(job, target)[0]) for job in self._jobs]

    def _seconds(self, kernel: Built) -> float:
        self._check_time()
        return self._bench.seconds(kernel)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError


def winner(
    timer: Callable[[T], float], default: T, ranked: Sequence[T], least_gain: float = _LEAST_GAIN
) -> Verdict[T]:
    """Time the first of `ranked` afresh and in turns, and then the best against the default.

    The lowest of many timings is partly luck, so `ranked` only names the finalists.
    """
    finalists = [(list[float](), each) for each in ranked[:_FINALISTS]]
    while len(finalists) > 1:
        more = interleaved(timer, [each for _, each in finalists], _FINAL_ROUNDS)
        for (times, _), new in zip(finalists, more, strict=True):
            times += new
        finalists.sort(key=lambda each: statistics.median(each[0]))
        del finalists[(len(finalists) + 1) // 2 :]
    challenger, pairs = finalists[0][1], list[tuple[float, float]]()
    for runs, needed in _TESTS:
        pairs += zip(*interleaved(timer, [default, challenger], runs - len(pairs)), strict=True)
        usual, best = map(statistics.median, zip(*pairs, strict=True))
        wins = sum(own < theirs for theirs, own in pairs)
        if wins >= needed or 2 * wins < runs or best * least_gain >= usual:
            break
    if math.inf in (*finalists[0][0], *(own for _, own in pairs)):
        reason = "the best other candidate crashed or hung when timed again"
    elif not best < usual < math.inf:
        reason = "no other candidate was faster when timed again"
    elif best * least_gain >= usual:
        reason = (
            f"the best other candidate was only {usual / best - 1:.1%} faster, "
            f"and a record needs over {least_gain - 1:.0%}"
        )
    elif wins < needed:
        reason = (
            f"the best other candidate seemed {usual / best - 1:.0%} faster, but won only {wins} "
            f"of {runs} timings, and a record needs {needed}; tune on an idle machine"
        )
    else:
        return Verdict(challenger, usual, best)
    return Verdict(default, usual, usual, reason)


def interleaved(
    timer: Callable[[T], float], candidates: Sequence[T], rounds: int
) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in candidates]
    for turn in range(rounds):
        for place in range(len(candidates))[:: -1 if turn % 2 else 1]:
            times[place].append(timer(candidates[place]))
    return times
