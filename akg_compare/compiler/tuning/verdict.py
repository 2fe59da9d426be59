"""Decides whether a schedule is faster than the default beyond noise."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_FINALISTS, _FINAL_ROUNDS = 4, 3
# By chance alone, a schedule no faster than the default wins this often 2% of the time.
_DUELS, _DUELS_TO_WIN, _LEAST_GAIN = 9, 8, 1.03


def winner(time: Callable[[T], float], default: T, ranked: Sequence[T]) -> tuple[T, float, float]:
    """Return the best, the default's seconds and the best's, all timed afresh and in turns.

    The lowest of many timings is partly luck, so `ranked` only names the finalists.
    """
    finalists = [*ranked[:_FINALISTS], default]
    *medians, usual = map(statistics.median, _in_turns(time, finalists, _FINAL_ROUNDS))
    if min(medians, default=math.inf) >= usual:
        return default, usual, usual
    challenger = finalists[medians.index(min(medians))]
    theirs, own = _in_turns(time, [default, challenger], _DUELS)
    usual, best = statistics.median(theirs), statistics.median(own)
    wins = sum(mine < other for mine, other in zip(own, theirs, strict=True))
    is_confirmed = wins >= _DUELS_TO_WIN and best * _LEAST_GAIN < usual < math.inf
    return (challenger, usual, best) if is_confirmed else (default, usual, usual)


def _in_turns(time: Callable[[T], float], entrants: Sequence[T], rounds: int) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in entrants]
    for turn in range(rounds):
        for place in range(len(entrants))[:: -1 if turn % 2 else 1]:
            times[place].append(time(entrants[place]))
    return times
