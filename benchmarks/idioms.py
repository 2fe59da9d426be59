"""The idioms group: plain NumPy functions under `ac.fuse`, unchanged, allocation included."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import job_peers, numpy_functions, timing
from benchmarks.contest import announce
from benchmarks.jobs import Job, chosen, hundredths
from benchmarks.jobs import agrees as values_agree
from benchmarks.operands import MI, Array, Fill, between, draw
from benchmarks.peers import aligned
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
)
from benchmarks.throughput import beats_every_peer
from benchmarks.timing import Call

_SECONDS, _MEAN_GOAL = 4.0, 8


def _one_of(shares: dict[int, float]) -> Fill:
    def fill(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
        return rng.choice(np.array(list(shares), array.dtype), array.shape, p=list(shares.values()))

    return fill


def _reflectances(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    return between(1, 6000)(rng, array, earlier) / 10_000


def _lidar(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    # On a grid, so that squares are exact and XLA's fused multiply-add moves no point out of range.
    steps = rng.integers((-3840, -3840, -256, 0), (3840, 3840, 256, 64), array.shape, np.int16)
    return steps / np.float32(64)


def _boxes(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
    # In whole pixels, so that areas are exact too.
    corners = rng.integers(0, 512, (array.shape[0], 2))
    return np.hstack([corners, corners + rng.integers(16, 256, corners.shape)])


def _readings(gaps: float) -> Fill:
    """Fill with noise and 0.5% spikes, far enough apart that no rounding of a mean matters."""

    def fill(rng: np.random.Generator, array: Array, earlier: list[Any]) -> np.ndarray:
        values, luck = between(19, 21)(rng, array, earlier), rng.random(array.shape, np.float32)
        values[luck < 0.005] += 10
        values[luck > 1 - gaps] = np.nan
        return values

    return fill


_SCENE, _ORDERS = (4096, 4096), (16 * MI,)
_COUNTS = Array("uint16", _SCENE, between(7000, 30_000))
# Landsat's QA_PIXEL: clear, water, cloud, shadow, cirrus and fill.
_QA = _one_of({21824: 0.6, 21952: 0.1, 22280: 0.15, 23888: 0.05, 54596: 0.05, 1: 0.05})
_BOX = {"x_min": -20.0, "x_max": 55.0, "y_min": -40.0, "y_max": 40.0, "z_min": -3.0, "z_max": 2.0}
_COLUMNS = {
    "day": Array("int32", _ORDERS, between(19_000, 20_096)),
    "quantity": Array("int16", _ORDERS, between(1, 21)),
    "price": Array("float32", _ORDERS, between(1, 500)),
    "discount": Array("float32", _ORDERS, hundredths),
    "returned": Array("bool", _ORDERS, _one_of({0: 0.95, 1: 0.05})),
}
_MASKS = (128, 512, 512)

# A row's function has the name `kind` in `numpy_functions`, `numba_idioms` and `jax_idioms`.
IDIOMS = (
    Job("skin mask", "skin_mask", (Array("uint8", (2160, 3840, 3), between(0, 256)),)),
    Job("local maxima", "local_maxima", (Array("float32", _SCENE, between(0, 1)), 0.9)),
    Job("NDVI of the clear pixels", "clear_ndvi", (_COUNTS, _COUNTS, Array("uint16", _SCENE, _QA))),
    Job("land-cover classes", "land_cover", (Array("float32", _SCENE, _reflectances),) * 4),
    Job("lidar crop", "crop_cloud", (Array("float32", (6_000_000, 4), _lidar), 50.0)),
    Job(
        "IoU with 2,048 boxes",
        "overlapping",
        (Array("float32", (8192, 4), _boxes), Array("float32", (2048, 4), _boxes), 0.5),
    ),
    Job(
        "spikes in a series", "find_spikes", (Array("float32", (32 * MI,), _readings(0)), 25.0, 5.0)
    ),
    Job("z-score outliers", "drop_outliers", (Array("float32", (16 * MI,), _readings(0.02)), 3.0)),
    Job("sales summary of five columns", "sales_summary", (*_COLUMNS.values(), 19_365, 19_730)),
    Job(
        "precision, recall and Dice",
        "segmentation_scores",
        (
            Array("float32", _MASKS, between(0, 1)),
            Array("uint8", _MASKS, _one_of({0: 0.7, 1: 0.25, 255: 0.05})),
            0.5,
        ),
    ),
)
# The functions that take a dict, which a job's operands cannot hold.
_WITH_DICTS: dict[str, Callable[..., list[Any]]] = {
    "crop_cloud": lambda points, radius: [points, _BOX, radius],
    "sales_summary": lambda *given: [dict(zip(_COLUMNS, given[:-2], strict=True)), *given[-2:]],
}


def arguments_of(job: Job) -> list[Any]:
    """Return the data that the row's NumPy function is called with."""
    operands = draw(job.operands)
    return _WITH_DICTS[job.kind](*operands) if job.kind in _WITH_DICTS else operands


def _ours(kind: str, arguments: list[Any]) -> Call:
    return partial(ac.fuse(getattr(numpy_functions, kind)), *arguments)


def _numpy(kind: str, arguments: list[Any]) -> Call:
    return partial(getattr(numpy_functions, kind), *arguments)


def _numba(kind: str, arguments: list[Any]) -> Call:
    from benchmarks import numba_idioms

    def own(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: own(value) for key, value in x.items()}
        return job_peers.Numba.own([x])[0]

    return partial(getattr(numba_idioms, kind), *map(own, arguments))


def _jax(kind: str, arguments: list[Any]) -> Call:
    import jax

    from benchmarks import jax_idioms

    jax.config.update("jax_platforms", "cpu")
    function, own = getattr(jax_idioms, kind), jax.device_put(jax.tree.map(aligned, arguments))
    return lambda: jax.block_until_ready(function(*own))


# Each has its module, and a maker of its call.
PEERS = {NUMPY: ("numpy", _numpy), "JAX": ("jax", _jax), "Numba": ("numba", _numba)}


def run(settings: Settings) -> Group:
    peers = [name for name in PEERS if name == NUMPY or settings.wants_peer(name)]
    results = [measure(job, peers, settings) for job in chosen(IDIOMS, settings)]
    mean = geometric_mean(result.speedup(NUMPY) for result in results)
    return Group("idioms", peers, results, [Goal("x NumPy, geometric mean", mean, _MEAN_GOAL)])


def measure(job: Job, peers: list[str], settings: Settings) -> Result:
    """Check each contender against NumPy, and time the right ones together."""
    announce(job.name)
    arguments, result = arguments_of(job), Result(job.name)
    expected = _numpy(job.kind, arguments)()
    calls = {}
    for name in (ALLOCATING, *peers):
        ours = name == ALLOCATING
        module, bind = (ac.__name__, _ours) if ours else PEERS[name]
        status = FAILED if ours else NOT_APPLICABLE
        if find_spec(module) is None:
            result.absent[name] = MISSING
            continue
        try:
            call = bind(job.kind, arguments)
            if agrees(call(), expected, ours=ours):
                calls[name] = call
            else:
                result.drop(name, status, "wrong result")
        except Exception as error:
            result.drop(name, status, error)
    seconds = settings.seconds or _SECONDS
    samplers = {name: timing.bursts(call, seconds) for name, call in calls.items()}
    result.times = timing.interleave(samplers, seconds)
    result.goals.append(beats_every_peer(result))
    return result


def agrees(found: Any, expected: Any, *, ours: bool) -> bool:
    """Compare as the jobs do, through tuples and dicts. A peer may differ in dtype."""
    if isinstance(expected, dict):
        if not isinstance(found, dict) or found.keys() != expected.keys():
            return False
        return all(agrees(found[key], value, ours=ours) for key, value in expected.items())
    if isinstance(expected, tuple):
        if not isinstance(found, tuple) or len(found) != len(expected):
            return False
        return all(agrees(*pair, ours=ours) for pair in zip(found, expected, strict=True))
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or (ours and found.dtype != expected.dtype):
        return False
    return np.array_equal(found, expected, equal_nan=True) or values_agree(found, expected)
