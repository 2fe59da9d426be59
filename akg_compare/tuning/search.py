"""One kernel's search: try candidates, keep those that are right, and confirm the winner."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from akg_compare.errors import TargetError
from akg_compare.plan.steps import Step
from akg_compare.runtime.targets import Target
from akg_compare.tuning import candidates, problems
from akg_compare.tuning.bench import Bench, Tracker

# Each batch restarts the builder's workers, which takes as long as building a dozen candidates.
_BATCH, _TIMED_BATCH = 32, 8
_FINALISTS, _FINAL_ROUNDS = 3, 3
# By chance alone, a schedule no faster than the default wins this often 2% of the time.
_DUELS, _DUELS_TO_WIN, _LEAST_GAIN = 9, 8, 1.03


class _Tried(NamedTuple):
    seconds: float
    choices: dict[str, int]
    built: Any


def search(
    step: Step,
    scalars: Sequence[float],
    target: Target,
    most_trials: int,
    deadline: float,
    seed: int,
    known: dict[str, int],
    tracker: Tracker | None,
    advance: Callable[[int], None],
) -> tuple[float, float, dict[str, int], dict[str, int], int, int]:
    """Search a step's schedule. `known` holds an earlier record's choices, to try again.

    Returns the first six fields of a `TuneResult`. Only a confirmed winner is the best.
    """
    signature = step.signature
    default = candidates.defaults(signature, target)
    first = [default, *([default | known] if default | known != default else [])]
    drawn = (each for each in candidates.draws(signature, target, seed) if each not in first)
    queue = itertools.islice(itertools.chain(first, drawn), max(most_trials, len(first)))
    tasks = problems.problems(step, scalars)
    with contextlib.closing(Bench(step, target, tasks, tracker)) as bench:
        right: list[_Tried] = []
        trials = 0
        answers: tuple[float, ...] = ()
        size = _BATCH if deadline == float("inf") else _TIMED_BATCH
        while (not trials or time.monotonic() < deadline) and (
            batch := list(itertools.islice(queue, size))
        ):
            built = bench.build(batch)
            outcomes = bench.run(built, together=True)
            for choices, library, outcome in zip(batch, built, outcomes, strict=True):
                if not trials and outcome.error:
                    reason = outcome.error.splitlines()[-1]
                    raise TargetError(f"the default schedule could not be tried: {reason}")
                answers = answers or outcome.answers
                trials += 1
                advance(1)
                if outcome.answers == answers:
                    right.append(_Tried(outcome.seconds, choices, library))
        base, best = _confirm(bench, right[0], sorted(right[1:], key=lambda each: each.seconds))
    return base.seconds, best.seconds, default, best.choices, trials, trials - len(right)


def _confirm(bench: Bench, default: _Tried, ranked: Sequence[_Tried]) -> tuple[_Tried, _Tried]:
    """Return the default and the winner, timed afresh: the best of many timings is partly luck."""
    finalists = ranked[:_FINALISTS]
    if not finalists:
        return default, default
    medians = list(map(statistics.median, _interleaved(bench, finalists, _FINAL_ROUNDS)))
    challenger = finalists[medians.index(min(medians))]
    base, own = _interleaved(bench, [default, challenger], _DUELS)
    default = default._replace(seconds=statistics.median(base))
    challenger = challenger._replace(seconds=statistics.median(own))
    wins = sum(mine < theirs for mine, theirs in zip(own, base, strict=True))
    is_faster = challenger.seconds * _LEAST_GAIN < default.seconds < float("inf")
    return default, challenger if wins >= _DUELS_TO_WIN and is_faster else default


def _interleaved(bench: Bench, entrants: Sequence[_Tried], rounds: int) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in entrants]
    for turn in range(rounds):
        order = list(range(len(entrants)))[:: -1 if turn % 2 else 1]
        outcomes = bench.run([entrants[each].built for each in order])
        for place, outcome in zip(order, outcomes, strict=True):
            times[place].append(outcome.seconds)
    return times
