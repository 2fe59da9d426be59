"""The jit group: calls under `jax.jit`, beside the same call on NumPy arrays and JAX's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import timing
from benchmarks.contest import announce
from benchmarks.results import ALLOCATING, FAILED, Goal, Group, Result, Settings, ratio

_SECONDS, _SMALL, _LARGE = 1.5, 16, 64 << 20
_ARRAYS, _JAX = "on arrays", "JAX"
# Each takes two float32 arrays and a Python float. A mask is counted where the row says so.
_FORMULAS: dict[str, tuple[Callable[..., Any], bool]] = {
    "less": (lambda a, b, limit: a < b, False),
    "in range of a scalar": (lambda a, b, limit: (a > limit) & (a < b), False),
    "count": (lambda a, b, limit: a < b, True),
}


def run(settings: Settings) -> Group:
    if find_spec("jax") is None:
        return Group("jit", [], [], notes=["Not run: this group needs JAX."])
    import jax

    # JAX takes its GPU if it has one. There, only its own time is a peer.
    device = jax.devices()[0]
    peers = [_ARRAYS, _JAX] if device.platform == "cpu" else [_JAX]
    results = [
        _measure(name, *formula, size, peers, settings.seconds or _SECONDS)
        for size in (_SMALL, max(int(_LARGE * settings.scale), _SMALL + 1))
        for title, formula in _FORMULAS.items()
        if settings.wants_row(name := f"{title} under jit, {size:,}")
    ]
    return Group("jit", peers, results, notes=[f"On {device.device_kind}."] if results else [])


def _measure(
    name: str, mask: Callable[..., Any], counts: bool, size: int, peers: list[str], seconds: float
) -> Result:
    import jax

    announce(name)
    operands = [*np.random.default_rng(0).random((2, size), np.float32), 0.25]
    placed = [*map(jax.numpy.asarray, operands[:2]), operands[2]]
    ours = ac.fuse((lambda a, b, limit: ac.count(mask(a, b, limit))) if counts else mask)
    plain = (lambda a, b, limit: mask(a, b, limit).sum()) if counts else mask

    def under_jit(function: Callable[..., Any]) -> timing.Call:
        jitted = jax.jit(function)
        return lambda: jitted(*placed).block_until_ready()

    calls = {
        ALLOCATING: under_jit(ours),
        _ARRAYS: partial(ours, *operands),
        _JAX: under_jit(plain),
    }
    result, expected = Result(name), plain(*operands)
    samplers = {}
    for each in (ALLOCATING, *peers):
        if np.array_equal(calls[each](), expected):
            samplers[each] = timing.bursts(calls[each], seconds)
        else:
            result.drop(each, FAILED, "wrong result")
    result.times = timing.interleave(samplers, seconds)
    peer, bound = (_JAX, 2) if size == _SMALL else (peers[0], 1.1)
    cost = ratio(result.ours, result.times.get(peer))
    result.goals.append(Goal(f"x the time, {peer}", cost, bound, at_most=True))
    return result
