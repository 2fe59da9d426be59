"""Says which choices to time next, by Bayesian optimisation: a model that suits few trials."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

Chosen = dict[str, int]

# Two schedules are unlike for each choice in which they differ: at all, and by the square of how
# far. Each choice's weights start from these, and the fit pulls them back, as it does the rest.
_WEIGHTS, _VARIANCE, _NOISE, _SPREAD = (0.02, 0.3), 2, 0.03, 1.5
_FIT_STEPS, _FIT_RATE = 12, 0.25
# Times more than this far above the best are compressed: how bad they are says little.
_NEAR = 0.2
# Until it has this many times, it draws at random.
_FIRST_TRIALS = 4
# The most that a candidate's choices are likely to be drawn again, and not kept from its parent.
_RATE = 0.5
# It scores this many changes of the leaders, and remembers this many trials, being cubic in them.
_POOL, _LEADERS, _MOST_TRIALS = 800, 4, 128
_EXPLORATION = 1.5


class Optimizer:
    """`propose` gives choices that it has not given or been told of; `tell` gives it times."""

    def __init__(self, offered: Mapping[str, Sequence[int]], default: Chosen, seed: int) -> None:
        self._offered, self._rng = offered, np.random.default_rng(seed % 2**64)
        self._sizes = np.array([len(each) for each in offered.values()], int)
        self._default = self._point(default)
        self._seen, self._seconds = {self._default}, dict[tuple[int, ...], float]()

    def tell(self, chosen: Chosen, seconds: float) -> None:
        """A candidate that failed takes an infinite time."""
        self._seen.add(point := self._point(chosen))
        self._seconds[point] = seconds

    def propose(self, count: int) -> list[Chosen]:
        """Return up to `count` choices. There are none when the space is covered."""
        if len(self._seconds) < _FIRST_TRIALS:
            # Most good schedules share much with the default.
            picked = self._changes(np.array([self._default], int), _RATE)[:count]
        else:
            model = self._model()
            pool = self._changes(model.ranked()[:_LEADERS], self._rng.uniform(0, _RATE, (_POOL, 1)))
            picked = pool[model.most_promising(pool, count)]
        self._seen.update(map(tuple, picked.tolist()))
        return [*map(self._chosen, picked)]

    def ranked(self) -> list[Chosen]:
        """Return what it was told of, fastest first, by times smoothed with their neighbours'."""
        return [*map(self._chosen, self._model().ranked())]

    def _model(self) -> "_GaussianProcess":
        points = sorted(self._seconds, key=self._seconds.__getitem__)[:_MOST_TRIALS]
        seconds = np.array([self._seconds[each] for each in points])
        return _GaussianProcess(np.array(points, int), seconds, self._sizes)

    def _changes(self, parents: np.ndarray, rate: float | np.ndarray) -> np.ndarray:
        """Return new points: parents with each choice drawn again at this rate, or else any."""
        for odds in (rate, 1):
            drawn = self._rng.integers(self._sizes, size=(_POOL, len(self._sizes)))
            changed = np.where(
                self._rng.random(drawn.shape) < odds, drawn, self._rng.choice(parents, _POOL)
            )
            if new := [
                n for n in dict.fromkeys(map(tuple, changed.tolist())) if n not in self._seen
            ]:
                return np.array(new)
        return drawn[:0]

    def _point(self, chosen: Chosen) -> tuple[int, ...]:
        return tuple(values.index(chosen[name]) for name, values in self._offered.items())

    def _chosen(self, point: np.ndarray) -> Chosen:
        pairs = zip(self._offered.items(), point, strict=True)
        return {name: values[place] for (name, values), place in pairs}


class _GaussianProcess:
    """Predicts the cost of a point. It learns from the times how much each choice matters."""

    def __init__(self, points: np.ndarray, seconds: np.ndarray, sizes: np.ndarray) -> None:
        self._points, self._spans = points, np.maximum(sizes - 1, 1)
        slowest = seconds[seconds < math.inf].max()
        costs = np.log1p(np.log(np.minimum(seconds, slowest * 1.1) / seconds.min()) / _NEAR)
        self._costs = (costs - costs.mean()) / (costs.std() or 1)
        gaps, ones = self._gaps(points, points), np.eye(len(points))
        # The logarithms of the weights, the variance and the noise climb their posterior.
        prior = np.log([*np.repeat(_WEIGHTS, len(sizes)), _VARIANCE, _NOISE])
        fitted, squares = prior.copy(), np.zeros_like(prior)
        for step in range(1, _FIT_STEPS + 1):
            self._weights, (self._variance, self._noise) = np.split(np.exp(fitted), [-2])
            covariance = self._covariance(gaps)
            self._inverse = np.linalg.inv(covariance + (self._noise + 1e-6) * ones)
            pull = self._inverse @ self._costs
            excess = (np.outer(pull, pull) - self._inverse) / 2
            shares = excess * covariance
            by_weight = -self._weights * np.einsum(
                "ij,ijk", shares * covariance / self._variance, gaps
            )
            slope = np.array([*by_weight, shares.sum(), self._noise * excess.trace()])
            slope -= (fitted - prior) / _SPREAD**2
            squares += slope**2
            fitted += _FIT_RATE * slope / np.sqrt(squares / step + 1e-9)

    def ranked(self) -> np.ndarray:
        smoothed = self._costs - self._noise * self._inverse @ self._costs
        return self._points[np.argsort(smoothed, kind="stable")]

    def most_promising(self, pool: np.ndarray, count: int) -> list[int]:
        """Return the places of the lowest confidence bounds. Each narrows those near it."""
        near = self._covariance(self._gaps(pool, self._points))
        solved = near @ self._inverse
        mean, unknown = solved @ self._costs, self._variance - (solved * near).sum(1)
        places, learnt = list[int](), np.zeros((len(pool), 0))
        for _ in range(min(count, len(pool))):
            bounds = mean - _EXPLORATION * np.sqrt(np.maximum(unknown, 0))
            bounds[places] = math.inf
            places.append(n := int(bounds.argmin()))
            shared = self._covariance(self._gaps(pool, pool[[n]]))[:, 0]
            shared -= solved @ near[n] + learnt @ learnt[n]
            learnt = np.c_[learnt, shared / np.sqrt(max(unknown[n], 0) + self._noise)]
            unknown -= learnt[:, -1] ** 2
        return places

    def _gaps(self, some: np.ndarray, others: np.ndarray) -> np.ndarray:
        gaps = ((some[:, None] - others) / self._spans) ** 2
        return np.concatenate([gaps > 0, gaps], -1)

    def _covariance(self, gaps: np.ndarray) -> np.ndarray:
        """The rational quadratic one, under which far points still say something."""
        return self._variance / (1 + np.einsum("ijk,k", gaps, self._weights))
