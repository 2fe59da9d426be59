"""The jobs group: from a predicate to its rows, positions or totals, allocation included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import job_peers, memory, timing
from benchmarks.bandwidth import read_probe
from benchmarks.contest import announce
from benchmarks.operands import MI, Array, Operand, between, constant, describe, draw
from benchmarks.results import (
    ALLOCATING,
    FAILED,
    MISSING,
    NOT_APPLICABLE,
    NUMPY,
    Goal,
    Group,
    Result,
    Settings,
    geometric_mean,
    ratio,
)

_SECONDS = 4.0
LIMIT, _FULL_PASS = "limit", "full pass"
# The system rounds a large array up to whole pages of this size.
_SLACK_BYTES = 2**21


@dataclass(frozen=True)
class Job:
    """One row. Its function here, and each peer's in `job_peers`, go by the name `kind`."""

    title: str
    kind: str
    operands: tuple[Operand, ...]
    # The most times the limit, and the fewest times a peer's speed or that of the full pass.
    goals: dict[str, float] = field(default_factory=dict)

    @property
    def swept(self) -> Array:
        arrays = (each for each in self.operands if isinstance(each, Array))
        return max(arrays, key=lambda array: array.nbytes)

    @property
    def name(self) -> str:
        return f"{self.title}, {describe(self.swept.shape)}"

    def scaled(self, scale: float) -> Job:
        """Return the job with `scale` times the rows. Sets and edges stay as they are."""

        def resized(each: Operand) -> Operand:
            if not isinstance(each, Array) or each.shape[0] != self.swept.shape[0]:
                return each
            return replace(each, shape=(math.ceil(each.shape[0] * scale), *each.shape[1:]))

        return replace(self, operands=tuple(map(resized, self.operands)))


def _revenue(day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
    start, stop, low, high, most = bounds
    kept = (day >= start) & (day < stop) & (discount >= low) & (discount <= high)
    return ac.sum(price * discount, where=kept & (quantity < most))


OURS: dict[str, Callable[..., Any]] = {
    "select": ac.fuse(lambda x, bound: ac.filter(x, x < bound)),
    "positions": ac.fuse(lambda x, bound: ac.flatnonzero(x < bound)),
    "crop": ac.fuse(lambda points, r: ac.filter(points, ac.sum(points * points, axis=1) < r * r)),
    "first": ac.fuse(lambda x, bound: ac.first(x > bound)),
    "revenue": ac.fuse(_revenue),
    "highest": ac.fuse(lambda x, bound: ac.max(x, where=x < bound)),
    "correct": ac.fuse(lambda logits, labels: ac.count(ac.argmax(logits, axis=1) == labels)),
    "isin": ac.isin,
    "search": ac.searchsorted,
    "confusion": ac.fuse(lambda truth, guess: ac.bincount(truth.astype("int32") * 21 + guess)),
}


def hundredths(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    return rng.integers(0, 11, array.shape) / 100


def _edges(count: int) -> Array:
    return Array("float32", (count,), constant(np.linspace(0, 1, count).tolist()))


_X = Array("float32", (32 * MI,), between(0, 1))
_LABELS, _ITEMS = Array("uint8", _X.shape, between(0, 21)), (24_000_000,)
_LINE_ITEMS = (
    Array("int32", _ITEMS, between(8036, 10562)),
    Array("float32", _ITEMS, hundredths),
    Array("float32", _ITEMS, between(1, 51)),
    Array("float32", _ITEMS, between(900, 105_000)),
    *(8766, 9131, 0.05, 0.07, 24.0),
)
_LOGITS = Array("float32", (65536, 1000)), Array("int64", (65536,), between(0, 1000))


def _members(count: int, span: int) -> tuple[Array, Array]:
    def among(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
        return rng.choice(earlier[0], array.shape)

    return Array("int32", _X.shape, between(0, span)), Array("int32", (count,), among)


JOBS = (
    Job("x[x < t], 1% kept", "select", (_X, 0.01), {LIMIT: 1.5}),
    Job("x[x < t], 50% kept", "select", (_X, 0.5), {"Polars": 1.5}),
    Job("flatnonzero(x < t), 1% kept", "positions", (_X, 0.01), {NUMPY: 3}),
    Job("flatnonzero(x < t), 50% kept", "positions", (_X, 0.5), {NUMPY: 2}),
    Job(
        "points within a radius",
        "crop",
        (Array("float32", (8_000_000, 3), between(-1, 1)), 0.75),
        {"Numba": 1.5},
    ),
    Job("first(x > t), in the first thousand", "first", (_X, 0.99), {_FULL_PASS: 500}),
    Job("TPC-H Q6 with its sum", "revenue", _LINE_ITEMS, {LIMIT: 1.15}),
    Job("max(x, where=x < t)", "highest", (_X, 0.5), {LIMIT: 1.15}),
    Job("argmax(logits, 1) == labels, counted", "correct", _LOGITS, {LIMIT: 1.2}),
    Job("isin int32, 8 values", "isin", _members(8, 100), {LIMIT: 1.3}),
    Job("isin int32, 2,000 values below 100,000", "isin", _members(2000, 10**5), {"Polars": 1.5}),
    Job("isin int32, 2,000 values below 2**31", "isin", _members(2000, 2**31 - 1), {"Polars": 1.5}),
    Job("searchsorted, 17 edges", "search", (_edges(17), _X), {NUMPY: 25}),
    Job("searchsorted, 256 edges", "search", (_edges(256), _X), {NUMPY: 10}),
    Job("confusion matrix of uint8 labels", "confusion", (_LABELS, _LABELS), {NUMPY: 5}),
)
_SCALED = ("x[x < t], 50% kept", "TPC-H Q6 with its sum", "confusion matrix of uint8 labels")


def run(settings: Settings) -> Group:
    peers = [name for name in job_peers.PEERS if name == NUMPY or settings.wants_peer(name)]
    jobs = chosen(JOBS, settings)
    group = Group("jobs", peers, [measure(job, peers, settings) for job in jobs])
    pairs = zip(jobs, group.results, strict=True)
    if gains := [result.speedup(NUMPY) for job, result in pairs if _FULL_PASS not in job.goals]:
        label = f"x NumPy, geometric mean of {len(gains)} full-pass rows"
        group.goals.append(Goal(label, geometric_mean(gains), 10))
    return group


def scaling(settings: Settings) -> Iterator[tuple[Result, Result]]:
    """Yield some jobs at their size, and at ten times that."""
    for job in chosen([each for each in JOBS if each.title in _SCALED], settings):
        small, large = (measure(replace(job, goals={}).scaled(n), [], settings) for n in (1, 10))
        yield small, large


def chosen(jobs: Any, settings: Settings) -> list[Job]:
    return [job.scaled(settings.scale) for job in jobs if settings.wants_row(job.name)]


def measure(job: Job, peers: list[str], settings: Settings) -> Result:
    """Check each contender against NumPy, and time the right ones together."""
    announce(job.name)
    operands, result, probe = draw(job.operands), Result(job.name), read_probe()
    expected = np.asarray(getattr(job_peers.NumPy, job.kind)(*operands))
    calls = {ALLOCATING: partial(OURS[job.kind], *operands)}
    if (
        not agrees(ours := np.asarray(calls[ALLOCATING]()), expected)
        or ours.dtype != expected.dtype
    ):
        result.drop(ALLOCATING, FAILED, "wrong result")
    for name in peers:
        peer = job_peers.PEERS[name]
        if find_spec(peer.module) is None:
            result.absent[name] = MISSING
        elif hasattr(peer, job.kind):
            calls[name] = partial(getattr(peer, job.kind), *peer.own(operands))
            if not agrees(peer.to_numpy(calls[name]()), expected):
                result.drop(name, NOT_APPLICABLE, "wrong result")
    timed = {name: call for name, call in calls.items() if name not in result.absent}
    timed[LIMIT] = probe.call
    if _FULL_PASS in job.goals:
        timed[_FULL_PASS] = partial(OURS[job.kind], operands[0], math.inf)
    seconds = settings.seconds or _SECONDS
    times = timing.interleave({n: timing.bursts(c, seconds) for n, c in timed.items()}, seconds)
    result.times = {name: taken for name, taken in times.items() if name in calls}
    if _FULL_PASS not in job.goals:
        result.bandwidth = probe.nbytes / times[LIMIT]
        moved = sum(getattr(each, "nbytes", 0) for each in (*operands, expected))
        result.limit = moved / result.bandwidth
    if (extra := memory.extra_bytes(calls[ALLOCATING])) is not None:
        result.extra_bytes[ALLOCATING] = extra
    result.goals += _goals(job, result, times)
    return result


def _goals(job: Job, result: Result, times: dict[str, float]) -> Iterator[Goal]:
    if result.fastest_peer:
        yield Goal("x fastest peer", result.speedup(result.fastest_peer), 1.0)
    for name, bound in job.goals.items():
        if name == LIMIT:
            yield Goal("x limit", result.over_limit, bound, at_most=True)
        else:
            yield Goal(f"x {name}", ratio(times.get(name), result.ours), bound)
    allowed = (math.prod(job.swept.shape) / 8 + _SLACK_BYTES) / 1e6
    yield Goal("MB extra", ratio(result.extra_bytes.get(ALLOCATING), 1e6), allowed, at_most=True)


def agrees(found: np.ndarray, expected: np.ndarray) -> bool:
    """Compare exactly, but for one float: a sum, which each library rounds in its own way."""
    if expected.ndim or expected.dtype.kind != "f":
        return bool(np.array_equal(found, expected))
    return math.isclose(float(found), float(expected), rel_tol=1e-4)
