"""The scaling group's rows on Dask arrays, whose blocks are made as they are needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import memory, timing
from benchmarks.contest import announce
from benchmarks.operands import MI
from benchmarks.results import ALLOCATING, FAILED, MISSING, Goal, Result, Settings, ratio

DASK = "Dask"
_BLOCKS, _BLOCK, _SECONDS = 16, MI, 2.0
# The peak moves by a few blocks with the threads' timing.
_SLACK_BYTES = 4 * 8 * _BLOCK


def _labelled(x: Any) -> Any:
    return import_module("xarray").DataArray(x, dims="t")


def _median(x: Any) -> Any:
    # Dask's own needs an axis, which it makes one block.
    return np.median(x, axis=0)


# Each row's function of floats and of integers below 1,000, and what those are wrapped in.
_ROWS: dict[str, tuple[Callable[..., Any], Callable[[Any], Any]]] = {
    "Dask cumsum": (lambda x, _: x.cumsum(0).max(), lambda x: x),
    "Dask weighted bincount": (lambda x, i: np.bincount(i, weights=x), lambda x: x),
    "Dask std": (lambda x, _: x.std(), lambda x: x),
    "Dask median": (lambda x, _: _median(x), lambda x: x),
    "Dask MAD": (lambda x, _: _median(abs(x - _median(x))), lambda x: x),
    "Dask-backed xarray, sum in range": (lambda x, i: (x * (i < 500)).sum(), _labelled),
}


def scaling(settings: Settings) -> Iterator[tuple[Result, Result]]:
    """Yield each row at its size, and with ten times the blocks."""
    for title in filter(settings.wants_row, _ROWS):
        small, large = (_measure(title, _BLOCKS * times, settings) for times in (1, 10))
        if (before := small.extra_bytes.get(ALLOCATING)) is not None:
            found = ratio(large.extra_bytes.get(ALLOCATING), 1e6)
            large.goals.append(Goal("MB extra", found, (before + _SLACK_BYTES) / 1e6, at_most=True))
        yield small, large


def _measure(title: str, blocks: int, settings: Settings) -> Result:
    (function, wrap), chunk = _ROWS[title], math.ceil(_BLOCK * settings.scale)
    announce((result := Result(f"{title}, {blocks} blocks of {chunk:,}")).name)
    if not (find_spec("dask") and find_spec("xarray")):
        result.drop(ALLOCATING, MISSING, "this row needs the dask and xarray packages")
        return result
    rng, size = import_module("dask.array").random.default_rng(0), blocks * chunk
    x, i = rng.random(size, chunks=chunk), rng.integers(0, 1000, size, chunks=chunk)

    def computed(own: Callable[..., Any]) -> np.ndarray:
        return np.asarray(own(wrap(x), wrap(i)).compute())

    calls = {ALLOCATING: partial(computed, ac.fuse(function)), DASK: partial(computed, function)}
    if not np.allclose(calls[ALLOCATING](), calls[DASK](), 1e-9, 0):
        result.drop(ALLOCATING, FAILED, "wrong result")
        return result
    seconds = settings.seconds or _SECONDS
    bursts = {name: timing.bursts(call, seconds) for name, call in calls.items()}
    result.times = timing.interleave(bursts, seconds)
    for name, call in calls.items():
        if (extra := memory.extra_bytes(call)) is not None:
            result.extra_bytes[name] = extra
    return result
