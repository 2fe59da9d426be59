"""Interleaved timing: short bursts of each contender in turn, and the median of each."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Call = Callable[[], Any]
# Runs a call so many times and returns the seconds taken.
Clock = Callable[[Call, int], float]
# Runs one burst and returns the seconds of its calls.
Sampler = Callable[[], list[float]]
Key = TypeVar("Key", bound=Hashable)

MIN_ROUNDS = 3
_BURST_SECONDS = 0.03
_SAMPLE_SECONDS = 2e-4
# Waking threads and filling caches are lost in a call this long, so it is a burst by itself.
_SLOW_CALL_SECONDS = 0.1
_IDLE_TIMEOUT_SECONDS = 0.5


def wall_clock(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


def bursts(call: Call, seconds: float, clock: Clock = wall_clock) -> Sampler:
    """Return a sampler for a call that has run before, sized for a row of `seconds`."""
    repeats = 1
    # Short calls are timed in batches, so that reading the clock costs nothing.
    while (elapsed := clock(call, repeats)) < _SAMPLE_SECONDS:
        repeats *= 2
    if elapsed > _SLOW_CALL_SECONDS:
        return lambda: [clock(call, 1)]
    if elapsed < _BURST_SECONDS:
        # The first timing may have been of cold threads.
        while (elapsed := clock(call, repeats)) < _SAMPLE_SECONDS:
            repeats *= 2
    samples = max(3, math.ceil(min(_BURST_SECONDS, seconds / 30) / elapsed))

    def burst() -> list[float]:
        call()
        return [clock(call, repeats) / repeats for _ in range(samples)]

    return burst


def interleave(
    samplers: Mapping[Key, Sampler], seconds: float, *, on_cpu: bool = True
) -> dict[Key, float]:
    """Run the samplers in turn for about `seconds`, and return the median of each."""
    samples: dict[Key, list[float]] = {key: [] for key in samplers}
    order = list(samplers)
    deadline = time.perf_counter() + seconds
    rounds = 0
    gc.disable()
    try:
        while order and (rounds < MIN_ROUNDS or time.perf_counter() < deadline):
            for key in order:
                if on_cpu:
                    wait_for_idle_threads()
                samples[key] += samplers[key]()
            order.reverse()
            rounds += 1
    finally:
        gc.enable()
    return {key: statistics.median(values) for key, values in samples.items()}


def wait_for_idle_threads() -> None:
    """Wait until no other thread runs: a pool that still spins would slow the next contender."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT_SECONDS
    while _another_thread_runs() and time.perf_counter() < deadline:
        time.sleep(0.001)


def _another_thread_runs() -> bool:
    for stat in Path("/proc/self/task").glob("*/stat"):
        if int(stat.parent.name) != threading.get_native_id():
            with contextlib.suppress(OSError):  # The thread has ended.
                if stat.read_bytes().rpartition(b") ")[2].startswith(b"R"):
                    return True
    return False
