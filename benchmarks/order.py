"""The order group: medians, quantiles, top-k and scans, allocation included."""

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
from benchmarks.contest import announce
from benchmarks.job_peers import pl, torch
from benchmarks.operands import MI, Array, between, describe, draw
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
    ratio,
)

_SECONDS, _PEERS = 4.0, (NUMPY, "Polars", "torch")
# The system rounds a large array up to whole pages of this size.
_SLACK_BYTES = 2**21
Form = Callable[[Any], Any]


@dataclass(frozen=True)
class Row:
    """`forms` has each peer's function of the data. Ours is NumPy's, fused, unless it is given."""

    title: str
    data: Array
    forms: dict[str, Form]
    # The fewest times a peer's speed.
    goals: dict[str, float] = field(default_factory=dict)
    ours: Form | None = None
    # The axis that `scaled` lengthens.
    axis: int = 0
    # The bytes that it may also take for each element of its result.
    working: int = 0

    @property
    def name(self) -> str:
        return f"{self.title}, {describe(self.data.shape)}"

    def scaled(self, scale: float) -> Row:
        shape = list(self.data.shape)
        shape[self.axis] = math.ceil(shape[self.axis] * scale)
        return replace(self, data=replace(self.data, shape=tuple(shape)))


def _floats(*shape: int, change: Form = lambda x: x) -> Array:
    return Array("float32", shape, lambda *given: change(between(-1, 1)(*given)))


def _outliers(x: Any) -> Any:
    centre = np.median(x)
    return abs(x - centre) > 1.9 * np.median(abs(x - centre))


def _polars_outliers(x: Any) -> Any:
    gaps = (x - x.median()).abs()
    return gaps > np.float32(1.9) * np.float32(gaps.median())


def _top_mask(x: Any) -> Any:
    return x >= np.partition(x, -50)[:, -50, None]


def _running_total(axis: int) -> Form:
    return lambda x: x.cumsum(axis)


def _top(k: int, data: Array, pattern: str = "") -> Row:
    """Each contender gives the values. Ours and torch's find the indices too."""
    forms = {
        NUMPY: lambda x: np.sort(np.partition(x, -min(k, x.shape[-1]))[..., -k:])[..., ::-1],
        "torch": lambda x: x.topk(min(k, x.shape[-1])).values,
    }
    return Row(
        f"topk(x, {k}){pattern}",
        data,
        forms,
        ours=lambda x: ac.topk(x, min(k, x.shape[-1]))[0],
        working=68,
    )


_SIZE, _LOGITS = 32 * MI, _floats(256, 151936)
_PATTERNS: dict[str, Form] = {
    "random": lambda x: x,
    "sorted": np.sort,
    "constant": np.ones_like,
    "periodic": lambda x: np.resize(x[:1024], x.shape),
    "three values": np.rint,
}
# torch's median is the lower of two middles, which is no more work.
_MEDIAN = {NUMPY: np.median, "Polars": lambda x: x.median(), "torch": lambda x: x.median()}
_BY_ROW = {NUMPY: lambda x: np.median(x, axis=1), "torch": lambda x: x.median(1).values}
ROWS = (
    *(
        Row(f"median, {name}", _floats(_SIZE, change=change), _MEDIAN, {"Polars": 2.5}, ac.median)
        for name, change in _PATTERNS.items()
    ),
    Row(
        "percentile(x, (2, 98))",
        _floats(_SIZE),
        {
            NUMPY: lambda x: np.percentile(x, (2, 98)),
            "Polars": lambda x: [x.quantile(q, "linear") for q in (0.02, 0.98)],
        },
        {NUMPY: 35},
    ),
    Row(
        "outliers by median and MAD", _floats(_SIZE), {NUMPY: _outliers, "Polars": _polars_outliers}
    ),
    *(
        Row("median of each row", _floats(_SIZE // size, size), _BY_ROW)
        for size in (25, 101, 1001, 65535)
    ),
    Row(
        "nanmedian over 12 images",
        _floats(12, 1024, 1024, change=lambda x: np.where(abs(x) > 0.8, np.nan, x)),
        {NUMPY: lambda x: np.nanmedian(x, axis=0), "torch": lambda x: x.nanmedian(0).values},
        {"torch": 10},
        axis=1,
    ),
    Row(
        "top-50 mask",
        _LOGITS,
        {NUMPY: _top_mask, "torch": lambda x: x >= x.topk(50).values[:, -1:]},
        {"torch": 3},
    ),
    _top(50, _LOGITS),
    *(
        _top(100, _floats(_SIZE, change=_PATTERNS[name]), f", {name}")
        for name in ("random", "sorted", "constant")
    ),
    _top(8, _floats(MI // 4, 64)),
    _top(MI // 4, _floats(4 * MI)),
    Row(
        "cumsum(x > 0)",
        _floats(_SIZE),
        {
            NUMPY: lambda x: np.cumsum(x > 0),
            "Polars": lambda x: (x > 0).cast(pl.Int64).cum_sum(),
            "torch": lambda x: torch.cumsum(x > 0, 0),
        },
        {NUMPY: 4},
    ),
    Row(
        "running maximum",
        _floats(_SIZE),
        {NUMPY: lambda x: np.maximum.accumulate(x), "Polars": lambda x: x.cum_max()},
    ),
    *(
        Row(
            f"float cumsum along axis {axis}",
            _floats(_SIZE // 4096, 4096),
            {NUMPY: _running_total(axis), "torch": _running_total(axis)},
        )
        for axis in (0, 1)
    ),
)
_SCALED = ("median, random", "median, sorted", "median, periodic", "top-50 mask", "cumsum(x > 0)")


def run(settings: Settings) -> Group:
    peers = [name for name in _PEERS if name == NUMPY or settings.wants_peer(name)]
    return Group("order", peers, [measure(row, peers, settings) for row in _chosen(settings)])


def scaling(settings: Settings) -> Iterator[tuple[Result, Result]]:
    """Yield some rows at their size, and at ten times that."""
    for row in _chosen(settings):
        if row.title in _SCALED:
            small, large = (
                measure(replace(row, goals={}).scaled(n), [], settings) for n in (1, 10)
            )
            yield small, large


def _chosen(settings: Settings) -> list[Row]:
    return [row.scaled(settings.scale) for row in ROWS if settings.wants_row(row.name)]


def measure(row: Row, peers: list[str], settings: Settings) -> Result:
    """Check each contender against NumPy, and time the right ones together."""
    announce(row.name)
    (x,), result = draw([row.data]), Result(row.name)
    calls = {ALLOCATING: partial(row.ours or ac.fuse(row.forms[NUMPY], strict=True), x)}
    expected, ours = row.forms[NUMPY](x), calls[ALLOCATING]()
    if ours.dtype != expected.dtype or not np.array_equal(ours, expected, equal_nan=True):
        result.drop(ALLOCATING, FAILED, "wrong result")
    del ours
    for name in (each for each in peers if each in row.forms):
        peer = job_peers.PEERS[name]
        if find_spec(peer.module) is None:
            result.absent[name] = MISSING
            continue
        calls[name] = partial(row.forms[name], peer.array(x))
        if not _is_near(np.asarray(calls[name]()), expected, x):
            result.drop(name, NOT_APPLICABLE, "wrong result")
    seconds = settings.seconds or _SECONDS
    timed = {n: timing.bursts(call, seconds) for n, call in calls.items() if n not in result.absent}
    result.times = timing.interleave(timed, seconds)
    if (extra := memory.extra_bytes(calls[ALLOCATING])) is not None:
        result.extra_bytes[ALLOCATING] = extra
    if result.fastest_peer:
        result.goals.append(Goal("x fastest peer", result.speedup(result.fastest_peer), 1.0))
    result.goals += (Goal(f"x {n}", result.speedup(n), least) for n, least in row.goals.items())
    allowed = max(x.nbytes / 10 + row.working * expected.size, _SLACK_BYTES) / 1e6
    result.goals.append(Goal("MB extra", ratio(extra, 1e6), allowed, at_most=True))
    return result


def _is_near(found: np.ndarray, expected: np.ndarray, x: np.ndarray) -> bool:
    """A peer may round in its own way. Over images, torch's lower middle is an element below."""
    if x.ndim == 3:
        return np.array_equal(found <= expected, expected == expected)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=1e-6, atol=1e-2)
