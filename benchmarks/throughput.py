"""The groups that run at memory speed, and their goals: comparisons, fused and scaling."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from benchmarks import jobs, lazy, order, peers
from benchmarks.bandwidth import read_probe
from benchmarks.contest import Case, Peer, measure
from benchmarks.results import (
    ALLOCATING,
    NUMPY,
    Goal,
    Group,
    Result,
    Settings,
    geometric_mean,
    ratio,
)
from benchmarks.rows import COMPARISONS, DIFFS, FUSED, Row

_SECONDS, _OUT_GOAL = 4.0, 1.1
# Below the smallest mask that a row could store, and above the kernel's counting error.
_NO_TEMPORARY_MB = 1.0
_SCALING_TITLES = (
    "less_equal float32 with a row",
    "less_equal float32 with a transposed view",
    "isclose float32",
    "count in range float32",
    "diff float32, all close",
)


def select(rows: Iterable[Row], settings: Settings) -> list[Row]:
    """Return the rows asked for, at the scale asked for. Names match at either size."""
    pairs = ((row, row.scaled(settings.scale)) for row in rows)
    return [sized for row, sized in pairs if any(map(settings.wants_row, (row.name, sized.name)))]


def against_limit(
    row: Row, contenders: Mapping[str, Peer], settings: Settings, *, with_memory: bool
) -> Result:
    """Measure a row beside the read bandwidth, and hold it to the limit and to `out=`."""
    probe = read_probe() if row.limit_goal else None
    seconds = settings.seconds or _SECONDS
    result = measure(Case.on_host(row), contenders, seconds, probe, with_memory=with_memory)
    if row.limit_goal:
        result.goals.append(Goal("x limit", result.over_limit, row.limit_goal, at_most=True))
    if row.takes_out:
        result.goals.append(Goal("x out=", result.over_out, _OUT_GOAL, at_most=True))
    return result


def beats_every_peer(result: Result, bound: float = 1.0) -> Goal:
    return Goal("x fastest peer", result.speedup(result.fastest_peer), bound)


def comparisons(settings: Settings) -> Group:
    return _group("comparisons", COMPARISONS, settings, mean_goal=3.0, with_memory=False)


def fused(settings: Settings) -> Group:
    return _group("fused", FUSED, settings, mean_goal=8.0, with_memory=True)


def scaling(settings: Settings) -> Group:
    contenders = {NUMPY: peers.PEERS[NUMPY]}
    rows = [row for row in COMPARISONS + FUSED + DIFFS if row.title in _SCALING_TITLES]
    pairs = [*jobs.scaling(settings), *order.scaling(settings), *lazy.scaling(settings)]
    for row in select(rows, settings):
        small, large = (
            against_limit(row.scaled(times), contenders, settings, with_memory=True)
            for times in (1, 10)
        )
        for result in (small, large):
            result.goals.append(_no_temporary(result))
        pairs.append((small, large))
    results = []
    for small, large in pairs:
        # Linear growth, with a fifth to spare for the share of the small row that stays in cache.
        large.goals.append(Goal("x time at 1x", ratio(large.ours, small.ours), 12.0, at_most=True))
        results += [small, large]
    return Group("scaling", [*contenders, lazy.DASK], results)


def _group(
    name: str, rows: tuple[Row, ...], settings: Settings, mean_goal: float, with_memory: bool
) -> Group:
    contenders = peers.chosen(settings)
    group = Group(name, list(contenders), [])
    speedups = []
    for row in select(rows, settings):
        result = against_limit(row, contenders, settings, with_memory=with_memory)
        result.goals.insert(0, beats_every_peer(result, row.peer_goal))
        if with_memory:
            result.goals.append(_no_temporary(result))
        # Skipping the data is thousands of times faster, and would carry the mean by itself.
        if not row.exits_early:
            speedups.append(result.speedup(NUMPY))
        group.results.append(result)
    if speedups:
        full_passes = sum(not row.exits_early for row in rows)
        label = f"x NumPy, geometric mean of {len(speedups)} of the {full_passes} full-pass rows"
        group.goals.append(Goal(label, geometric_mean(speedups), mean_goal))
    return group


def _no_temporary(result: Result) -> Goal:
    megabytes = ratio(result.extra_bytes.get(ALLOCATING), 1e6)
    return Goal("MB extra", megabytes, _NO_TEMPORARY_MB, at_most=True)
