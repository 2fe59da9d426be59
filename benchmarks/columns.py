"""The columns group: TPC-H query 6 on Arrow columns with nulls, which every contender shares."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks import job_peers, jobs, timing
from benchmarks.contest import announce
from benchmarks.operands import draw
from benchmarks.results import ALLOCATING, FAILED, MISSING, NOT_APPLICABLE, Group, Result, Settings
from benchmarks.throughput import beats_every_peer

_SECONDS, _NULLS, _COLUMNS = 4.0, 0.05, 4
_QUERY = next(job for job in jobs.JOBS if job.kind == "revenue")
# The rows of a chunk. pyarrow reads a Parquet file in chunks of 128Ki.
ROWS = {"Q6 with 5% nulls": None, "Q6 with 5% nulls, in chunks of 128Ki": 1 << 17}


def _polars(columns: list[Any], bounds: list[Any]) -> Callable[[], Any]:
    import polars as pl

    own = [pl.from_arrow(each, rechunk=False) for each in columns]
    return partial(job_peers.Polars.revenue, *own, *bounds)


def _pyarrow(columns: list[Any], bounds: list[Any]) -> Callable[[], Any]:
    scalars = map(job_peers.Arrow.scalar, bounds)
    return partial(lambda *given: job_peers.Arrow.revenue(*given).as_py(), *columns, *scalars)


PEERS = {"Polars": _polars, "pyarrow": _pyarrow}


def run(settings: Settings) -> Group:
    peers = [name for name in PEERS if settings.wants_peer(name)]
    rows = {title: size for title, size in ROWS.items() if settings.wants_row(title)}
    has_arrow = find_spec("pyarrow") and find_spec("nanoarrow")
    results = [measure(*each, peers, settings) for each in rows.items() if has_arrow]
    return Group("columns", peers, results)


def measure(title: str, chunk: int | None, peers: list[str], settings: Settings) -> Result:
    """Check each contender against NumPy on the rows with no null, and time the right ones."""
    import pyarrow as pa

    job = _QUERY.scaled(settings.scale)
    announce(name := job.name.replace(job.title, title))
    operands, rng, result = draw(job.operands), np.random.default_rng(1), Result(name)
    arrays, bounds = operands[:_COLUMNS], operands[_COLUMNS:]
    nulls = rng.random((_COLUMNS, rows := len(arrays[0])), np.float32) < _NULLS
    expected = job_peers.NumPy.revenue(*(each[~nulls.any(0)] for each in arrays), *bounds)
    whole = [pa.array(each, mask=mask) for each, mask in zip(arrays, nulls, strict=True)]
    starts = range(0, rows, chunk or rows)
    columns = [pa.chunked_array([n.slice(at, starts.step) for at in starts]) for n in whole]
    calls = {}
    for who in (ALLOCATING, *peers):
        if who != ALLOCATING and not find_spec(who.lower()):
            result.absent[who] = MISSING
            continue
        ours = partial(jobs.OURS[job.kind], *columns, *bounds)
        call = ours if who == ALLOCATING else PEERS[who](columns, bounds)
        if math.isclose(call(), expected, rel_tol=1e-4):
            calls[who] = call
        else:
            result.drop(who, FAILED if who == ALLOCATING else NOT_APPLICABLE, "wrong result")
    seconds = settings.seconds or _SECONDS
    samplers = {who: timing.bursts(call, seconds) for who, call in calls.items()}
    result.times = timing.interleave(samplers, seconds)
    result.goals.append(beats_every_peer(result))
    return result
