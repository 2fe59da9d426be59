"""Predicts a schedule's time from its choices: a Gaussian process, which suits few trials."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

# How unlike two schedules are for each choice in which they differ: at all, and from end to end.
_FOR_ANY_CHANGE, _FOR_THE_RANGE = 0.1, 0.4
# The share of the times' variance that is put down to noise, and the weight of what is unknown.
_NOISE, _CURIOSITY = 0.05, 1.0
# The most trials that it remembers, since its time is cubic in them.
_MOST_TRIALS = 512


class CostModel:
    def __init__(self, offered: Mapping[str, Sequence[int]]) -> None:
        self._offered = offered
        self._trials: list[tuple[float, list[float]]] = []

    def learn(self, chosen: Mapping[str, int], seconds: float) -> None:
        self._trials = sorted([*self._trials, (seconds, self._place(chosen))])[:_MOST_TRIALS]

    def promise(self, candidates: Sequence[Mapping[str, int]]) -> Array:
        """Return a positive score for each: high if it may well be fast."""
        if not self._trials or self._trials[0][0] == math.inf:
            return np.ones(len(candidates))
        seconds, known = map(np.array, zip(*self._trials, strict=True))
        # How bad the bad ones are says little of where the best is.
        costs = np.log(np.minimum(seconds / seconds[0], 2))
        costs = (costs - costs.mean()) / (costs.std() or 1)
        inverse = np.linalg.inv(_likeness(known, known) + _NOISE * np.eye(len(known)))
        near = _likeness(np.array([self._place(each) for each in candidates]), known)
        doubt = np.sqrt(np.maximum(1 - ((near @ inverse) * near).sum(1), 0))
        return np.exp(_CURIOSITY * doubt - near @ inverse @ costs)

    def _place(self, chosen: Mapping[str, int]) -> list[float]:
        return [v.index(chosen[name]) / max(len(v) - 1, 1) for name, v in self._offered.items()]


def _likeness(some: Array, others: Array) -> Array:
    gaps = abs(some[:, None] - others)
    return np.exp(-(_FOR_ANY_CHANGE * (gaps > 0) + _FOR_THE_RANGE * gaps).sum(-1))
