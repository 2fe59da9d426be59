"""The row, column or channel whose error stands out. Only those through the worst pair are read."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from akg_compare.verify.tensors.differences import Sums
from akg_compare.verify.tensors.regions import Index, Ranges, format_box, noun_of

# A slice has at least this many pairs, and the tensor at least this many such slices.
_LEAST = 8
# Its mean squared error is this many times that of the rest, and its SNR as much lower: 12 dB.
_TIMES = 16
# The squared mean error over the mean squared one: 0.64 in a dead row, and 0.1 in a tenth of one.
_SPREAD = 0.15
# Under this SNR, in dB, a slice is named although its tensor passes. Rounding to int8 by a row's
# largest value leaves more than that in a row of 16,384, whatever its outliers.
RUINED = 10

Key = tuple[int | None, ...]


class Slice(NamedTuple):
    """`at` has None for each axis that is whole. `share` is its part of the squared error."""

    at: Key
    snr_db: float
    share: float


class _Part(NamedTuple):
    """A slice's number of pairs, and its sums of squares."""

    at: Key
    pairs: float
    error: float
    signal: float

    def stands_out(self, whole: Sums[Any]) -> bool:
        rest = whole.error_squares - self.error
        # Rounding to a row's own scale makes its error large, but no larger beside its values.
        return bool(
            self.error * (whole.pairs - self.pairs) > _TIMES * rest * self.pairs
            and self.error * (whole.expected_squares - self.signal) >= _TIMES * rest * self.signal
        )


def worst_slice(
    shape: Index,
    whole: Sums[Any],
    at: Index,
    largest: float,
    sums_of: Callable[[list[Ranges]], list[Sums[Any]]],
) -> Slice | None:
    """Judge the slices through the `largest` error, which is `at` that index."""
    peak = largest * largest
    # Most tensors end here: their errors are all alike, or under 1% of the values.
    if peak * whole.pairs < max(20 * whole.error_squares, 1e-4 * whole.expected_squares):
        return None
    parts, keys = [], [*_through(at, shape)]
    for key, own in zip(keys, sums_of([_box(key, shape) for key in keys]), strict=False):
        part = _Part(key, own.pairs, own.error_squares, own.expected_squares)
        # One wrong pair does not make a wrong row, so the worst is left out.
        others = part._replace(error=part.error - peak)
        is_spread = (own.distance - largest) ** 2 > _SPREAD * own.pairs * others.error
        but_one = whole._replace(error_squares=whole.error_squares - peak)
        if own.pairs >= _LEAST and others.error > 1e-9 * peak and is_spread:
            parts += [part] * others.stands_out(but_one)
    return _worst(parts, whole)


def merged(
    shape: Index, whole: Sums[Any], blocks: Iterable[tuple[Slice, Index, float]]
) -> Slice | None:
    """Return that of a tensor, given each block's slice, shape and squared error."""
    parts: dict[Key, _Part] = {}
    for (key, snr_db, share), size, total in blocks:
        _, pairs, error, signal = parts.get(key, _Part(key, 0, 0, 0))
        own = share * total
        signal += own * 10 ** (snr_db / 10)
        parts[key] = _Part(key, pairs + _size(key, size), error + own, signal)
    kept = whole.pairs / math.prod(shape)
    wide = (n._replace(pairs=n.pairs * kept) for n in parts.values() if _is_most(n, shape))
    return _worst([each for each in wide if each.stands_out(whole)], whole)


def format_slice(key: Key, shape: Index) -> str:
    """Write "row 17" or "column 3" for a matrix, and otherwise as NumPy indexes it."""
    if len(shape) > 2:
        return format_box(_box(key, shape), shape)
    axis = key[0] is None
    return f"{noun_of(axis, 2)} {key[axis]}"


def _through(at: Index, shape: Index) -> Iterator[Key]:
    """Yield the slice at one index of each axis, and the line along the last axis."""
    keys = [
        tuple(n if axis == own else None for axis, n in enumerate(at)) for own in range(len(at))
    ]
    sizes = {key: _size(key, shape) for key in [*keys, (*at[:-1], None)]}
    return (key for key, size in sizes.items() if _LEAST <= size <= math.prod(shape) / _LEAST)


def _worst(parts: list[_Part], whole: Sums[Any]) -> Slice | None:
    if not parts:
        return None
    # Of two that hold the same error, the smaller says more.
    key, _, error, signal = max(parts, key=lambda each: each.error / math.sqrt(each.pairs))
    snr_db = 10 * (math.log10(signal) - math.log10(error)) if signal else -math.inf
    return Slice(key, snr_db, min(error / whole.error_squares, 1.0))


def _is_most(part: _Part, shape: Index) -> bool:
    return 2 * part.pairs >= _size(part.at, shape)


def _size(key: Key, shape: Index) -> int:
    return math.prod([size for at, size in zip(key, shape, strict=True) if at is None])


def _box(key: Key, shape: Index) -> Ranges:
    return tuple((0, n - 1) if at is None else (at, at) for at, n in zip(key, shape, strict=True))
