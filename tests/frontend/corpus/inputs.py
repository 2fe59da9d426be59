"""Registers idioms and draws their arguments."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_BY_MODULE = defaultdict(list)


class Idiom(NamedTuple):
    name: str
    function: Callable
    inputs: tuple
    sums: bool  # Float results depend on the order of a sum, so they need a tolerance.
    library: str = "numpy"

    def draw(self, rng, layout=lambda array: array):
        """Fresh arguments, with `layout` applied to each NumPy array among them."""
        return _draw(self.inputs, rng, layout)


def idiom(*inputs, sums=False, library="numpy"):
    """Register a function with its inputs, and return it unchanged."""

    def register(function):
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        _BY_MODULE[function.__module__].append(Idiom(name, function, inputs, sums, library))
        return function

    return register


def idioms_of(*modules):
    return [each for module in modules for each in _BY_MODULE[module.__name__]]


class Description:
    """Stands for an array until `make(rng)` draws one."""

    def __init__(self, make):
        self.make = make


def floats(*shape, dtype="float32", low=-4, high=4, special=True, gaps=False, minus_zero=True):
    """Values from `low` to `high`, half of them quarters so that comparisons tie.

    `special` mixes in NaN, infinities, zeros, a subnormal and a huge value; `gaps` adds NaN alone.
    `minus_zero=False` is for idioms that would otherwise take a maximum of -0.0 and 0.0.
    """
    tiny = np.finfo(dtype).smallest_subnormal
    # Huge in one sign only, and short of overflow, so that sums agree in any order.
    huge = float(np.finfo(dtype).max) ** 0.8
    odd = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0 if minus_zero else 0.0, tiny, huge], dtype)

    def make(rng):
        quarters = rng.integers(np.ceil(4 * low), np.floor(4 * high), shape, endpoint=True) / 4
        values = np.where(rng.random(shape) < 0.5, quarters, rng.uniform(low, high, shape))
        values = values.astype(dtype)
        if special:
            # Some draws have few or none, or a reduction of everything would always be NaN.
            chosen = rng.random(shape) < rng.choice([0.0, 0.02, 0.1, 0.2])
            values[chosen] = rng.choice(odd, np.count_nonzero(chosen))
        if gaps:
            values[rng.random(shape) < 0.15] = np.nan
        return values

    return Description(make)


def ints(*shape, low=None, high=None, dtype="int64"):
    """Integers from `low` up to but without `high` (by default all), with both ends among them."""
    first = np.iinfo(dtype).min if low is None else low
    last = np.iinfo(dtype).max if high is None else high - 1

    def make(rng):
        values = rng.integers(first, last, shape, dtype=dtype, endpoint=True)
        ends = rng.permutation(np.array([first, last], dtype))[: values.size]
        values.flat[rng.choice(values.size, len(ends), replace=False)] = ends
        return values

    return Description(make)


def bools(*shape, share=0.5):
    """Booleans of which about `share` are true."""
    return Description(lambda rng: rng.random(shape) < share)


def given(values, dtype):
    """The same values at every draw."""
    return Description(lambda rng: np.array(values, dtype))


def _draw(value, rng, layout):
    if isinstance(value, Description):
        return layout(value.make(rng))
    if isinstance(value, dict):
        return {key: _draw(item, rng, layout) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_draw(item, rng, layout) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **_draw(fields, rng, layout))
    return value
