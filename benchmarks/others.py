"""The others group: functions that were not written for `ac.fuse`, with it and without."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import timing
from benchmarks.contest import announce
from benchmarks.other_functions import OTHERS, SMALL, Other
from benchmarks.results import ALLOCATING, FAILED, Goal, Group, Result, Settings, geometric_mean

PLAIN = "plain"
_SECONDS, _BOUND, _GRACE_SECONDS = 0.3, 1.25, 10e-6
# Just large enough to run step by step, where recording costs the most beside the steps.
_MIDDLE = 270_000
# A pure function of a column gives an array, with the same values.
BETWEEN = "pandas.Series.between"
log = logging.getLogger(__name__)


def with_a_branch(x: np.ndarray) -> np.ndarray:
    if x.min() < 0:
        x = x - x.min()
    return (x > 0.25 * x.max()) & (x < 0.75 * x.max())


def with_a_break(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    power = real * real + imaginary * imaginary + 1e-12
    decibels = 10 * np.log10(power)
    return (decibels > -20) & (decibels < 3) & (real > 0)


def with_a_sort(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    distance = np.abs(x - y) / (np.abs(x) + np.abs(y) + 1e-9)
    limit = np.sort(distance)[distance.size // 2]
    return (distance > 0.5 * limit) & (distance < 1.5 * limit) & (x > 0)


def with_a_product(points: np.ndarray, planes: np.ndarray) -> np.ndarray:
    heights = ((points - 0.5) * 2) @ planes
    return ((heights > -1) & (heights < 1)).sum(axis=1)


def with_a_loop(image: np.ndarray) -> np.ndarray:
    """Grow the brightest pixels along their rows, through those that are fairly bright."""
    grown = changed = image > 0.9
    while changed.any():
        beside = np.roll(grown, 1, axis=1) | np.roll(grown, -1, axis=1)
        changed = beside & ~grown & (image > 0.7)
        grown = grown | changed
    return grown


def with_a_log(x: np.ndarray, limit: float) -> np.ndarray:
    outside = (np.abs(x) > limit) | np.isnan(x)
    log.debug("%d of %d readings are outside", outside.sum(), x.size)
    return np.where(outside, 0, x)


# One function for each kind of Python that cannot be traced whole.
KINDS = (
    Other(f"{__name__}.with_a_branch", lambda d: (d.normal(),)),
    Other(f"{__name__}.with_a_break", lambda d: (d.normal(), d.normal())),
    Other(f"{__name__}.with_a_sort", lambda d: (d.normal(), d.normal())),
    Other(f"{__name__}.with_a_product", lambda d: (d.normal(16), d.rng.standard_normal((16, 16)))),
    Other(f"{__name__}.with_a_loop", lambda d: (d.grey(),)),
    Other(f"{__name__}.with_a_log", lambda d: (d.gaps(), 2.5)),
)


def run(settings: Settings) -> Group:
    group = Group("others", [PLAIN], [])
    sizes: dict[str, Callable[[Other], int]] = {
        "small": lambda _: SMALL,
        "middle": lambda _: _MIDDLE,
        "large": lambda other: int(other.large * settings.scale),
    }
    for label, size_of in sizes.items():
        for listed in (OTHERS, KINDS):
            results = [
                measure(other, name, size_of(other), settings.seconds or _SECONDS)
                for other in listed
                if settings.wants_row(name := f"{other.name.removeprefix(f'{__name__}.')}, {label}")
            ]
            group.results += results
            if results and listed is OTHERS:
                mean = geometric_mean(result.speedup(PLAIN) for result in results)
                name = f"x the plain speed, geometric mean of {len(results)} {label} calls"
                group.goals.append(Goal(name, mean, 1 if label == "large" else 1 / _BOUND))
    return group


def measure(other: Other, name: str, size: int, seconds: float) -> Result:
    """Check the decorated function against the plain one, and time the two on the same data."""
    announce(name)
    result, size = Result(name), max(size, SMALL)
    functions = {PLAIN: other.function}
    try:
        fused = ac.fuse(other.function)
        wrong = next(disagreements(other, fused, size), None)
        if other.name == BETWEEN:
            given = other.arguments(size)[0]
            result.notes.append("ours gives an array, and not a Series")
            wrong = None if np.array_equal(fused(*given), other.function(*given)) else wrong
        if wrong:
            result.drop(ALLOCATING, FAILED, wrong)
        else:
            functions[ALLOCATING] = fused
    except Exception as error:
        result.drop(ALLOCATING, FAILED, error)
    arguments, keywords = other.arguments(size)
    samplers = {
        contender: timing.bursts(partial(function, *arguments, **keywords), seconds)
        for contender, function in functions.items()
    }
    result.times = timing.interleave(samplers, seconds)
    cost = result.ours and (result.ours - _GRACE_SECONDS) / result.times[PLAIN]
    result.goals.append(Goal("x the plain time, less 10 us", cost, _BOUND, at_most=True))
    return result


def disagreements(
    other: Other, fused: Callable[..., Any], size: int, seed: int = 0
) -> Iterator[str]:
    """Say how `fused` differs from the plain function: in results, in writes, or in views."""
    seen = []
    for function in (fused, other.function):
        arguments, keywords = other.arguments(size, seed)
        returned = dict(_parts(function(*arguments, **keywords), "result"))
        given = dict(_parts((arguments, keywords), "arguments"))
        views = [
            f"{name} of {base}"
            for name, part in returned.items()
            for base, whole in given.items()
            if isinstance(part, np.ndarray) and isinstance(whole, np.ndarray)
            if np.may_share_memory(part, whole)
        ]
        seen.append(returned | given | {"views": views})
    found, expected = seen
    for name in found | expected:
        if not _same(found.get(name), expected.get(name), sums=other.sums):
            yield f"{name} is {found.get(name)!r}, not {expected.get(name)!r}"


def _parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Take a value apart into its types, its labels and NumPy's values, each with a name."""
    yield f"the type of {name}", type(value)
    if isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(item, f"{name}[{key!r}]")
    elif isinstance(value, np.ma.MaskedArray):
        yield from _parts((value.data, value.mask, value.fill_value), name + ".parts")
    elif hasattr(value, "coords"):
        labels = {key: each.values for key, each in value.coords.items()}
        yield from _parts((value.values, value.dims, value.name, labels), name + ".parts")
    elif hasattr(value, "iloc"):
        yield from _parts((value.values, value.name, np.array(value.index)), name + ".parts")
    elif hasattr(value, "__dlpack__") or np.isscalar(value):
        yield name, np.asarray(value)
    else:
        yield name, value


def _same(found: Any, expected: Any, *, sums: bool) -> bool:
    if not (isinstance(found, np.ndarray) and isinstance(expected, np.ndarray)):
        return type(found) is type(expected) and found == expected
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    floats = expected.dtype.kind == "f"
    if sums and floats:
        bound = 2**8 * np.finfo(expected.dtype).eps
        return np.allclose(found, expected, bound, bound, equal_nan=True)
    return np.array_equal(found, expected, equal_nan=floats)
