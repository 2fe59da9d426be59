"""Fits a machine's defaults, one at a time, to the kernels that each of them changes."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence

from akg_compare.compiler.tuning import verdict
from akg_compare.compiler.tuning.bench import Bench, Built
from akg_compare.compiler.tuning.evolution import Chosen, default_choices
from akg_compare.compiler.tuning.problems import Job
from akg_compare.errors import TargetError
from akg_compare.runtime import processors
from akg_compare.runtime.targets import Target


class _OutOfTimeError(Exception):
    pass


def fit(
    jobs: Sequence[Job], target: Target, deadline: float, advance: Callable[[int], None]
) -> tuple[float, float, Chosen, Chosen, int, int]:
    """Return the first six fields of a `TuneResult`. Its times are geometric means."""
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
        rivals = {}
        for value in (each for each in values if each != self.best[name]):
            requests = enumerate(self._requests(self.best | {name: value}))
            changed = {n: each for n, each in requests if each[2] != self._kernels[n].choices}
            self._check_time()
            built = dict(zip(changed, self._bench.build(list(changed.values())), strict=True))
            outcomes = dict(zip(built, self._bench.run(list(built.values())), strict=True))
            is_right = all(each.answers == self.expected[n].answers for n, each in outcomes.items())
            self.trials, self.failures = self.trials + 1, self.failures + (not is_right)
            if built and is_right:
                rivals[value] = built
        places = sorted({place for built in rivals.values() for place in built})

        def seconds(value: int) -> float:
            kernels = (rivals.get(value, {}).get(n, self._kernels[n]) for n in places)
            return math.prod(map(self._seconds, kernels)) ** (1 / len(places))

        if rivals:
            self.best[name], before, after = verdict.winner(seconds, self.best[name], list(rivals))
            self.gain *= (before / after) ** (len(places) / len(self._jobs))
            for place, kernel in rivals.get(self.best[name], {}).items():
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
