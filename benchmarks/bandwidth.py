"""The rate at which all cores read memory, measured with NumPy alone."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks import machine, timing

_WORDS_PER_LINE = 8
_STREAMS = (2, 3, 4, 6)


@dataclass(frozen=True)
class Probe:
    """A call that moves `nbytes` as fast as the hardware can."""

    call: timing.Call
    nbytes: int


def _read_streams(words: np.ndarray, streams: int) -> None:
    # A core fetches several streams faster than one, and one word brings in its whole cache line.
    lines = words.reshape(streams, -1)[:, ::_WORDS_PER_LINE]
    np.einsum(",".join("i" * streams) + "->", *lines)


@functools.cache
def read_probe() -> Probe:
    """Return the fastest of several ways to read a buffer far larger than the caches."""
    nbytes = min(max(2**29, 8 * machine.cache_bytes()), 2**32)
    step = _WORDS_PER_LINE * int(np.lcm.reduce(_STREAMS))
    words = nbytes // 8 // machine.CORES // step * step
    pool = ThreadPoolExecutor(machine.CORES)
    # Written, since pages that were never touched all map to one page of zeros.
    parts = list(pool.map(lambda _: np.ones(words, np.uint64), range(machine.CORES)))
    readers = [np.max, *(functools.partial(_read_streams, streams=n) for n in _STREAMS)]
    calls = [lambda reader=reader: list(pool.map(reader, parts)) for reader in readers]
    times = timing.interleave({call: timing.bursts(call, 1.0) for call in calls}, 1.0)
    return Probe(min(times, key=times.__getitem__), sum(part.nbytes for part in parts))
