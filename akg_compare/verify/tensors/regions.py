"""The shape of an error: boxes that hold the failing pairs, and the axes on which they repeat.

Both are read off profiles, which count the mismatches at each index of each axis. A box is cut
where its profile has a gap or a step, and the pieces are profiled in turn.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Index = tuple[int, ...]
Ranges = tuple[tuple[int, int], ...]
Numbers = NDArray[np.int64]

MOST_BOXES = 16
_ROUNDS = 3
# A gap or a period counts only if scattered mismatches would give it less often than this.
_CHANCE = 1e-4


class Period(NamedTuple):
    """On `axis`, mismatches lie at `width` indices in every `step`, from `start` to `last`."""

    axis: int
    start: int
    last: int
    step: int
    width: int


class Pattern(NamedTuple):
    """Boxes in C order, the number of mismatches in each, and the periods of the whole."""

    boxes: tuple[Ranges, ...] = ()
    counts: tuple[int, ...] = ()
    periods: tuple[Period, ...] = ()


class Line(NamedTuple):
    """The bins of one axis that have mismatches: the first index of each, and their number."""

    at: Numbers
    counts: Numbers
    # The sum of their indices on the other axes, which tells apart two tiles that touch.
    sums: Numbers
    width: int = 1


class Profile(NamedTuple):
    """The mismatches in a box. `ranges` are tight."""

    mismatches: int
    ranges: Ranges
    lines: list[Line]


def volume(box: Ranges) -> int:
    return math.prod([high - low + 1 for low, high in box])


def is_shapeless(count: int, ranges: Ranges, first: Sequence[Index], size: int) -> bool:
    """Say, without reading the tensors, whether the mismatches fill their box or are scattered."""
    if count < 4 or count == (room := volume(ranges)):
        return True
    lengths = [high - low + 1 for low, high in ranges]
    if count > len(first):
        # Whole rows or columns add up to a multiple of their length.
        if room < 0.75 * size or any(n >= 16 and count % n == 0 for n in lengths):
            return False
        if count > 0.75 * room:
            return True
    flat = [0] * len(first)
    for length, indices in zip(lengths, zip(*first, strict=True), strict=True):
        flat = [before * length + at for before, at in zip(flat, indices, strict=True)]
    gaps = len({b - a for a, b in itertools.pairwise(flat)})
    if count == len(first):
        return 3 * gaps > 2 * (count - 1)
    # In noise the first ten are unevenly spaced, and about as dense as the rest.
    is_strided = math.gcd(*[index[-1] - ranges[-1][0] for index in first]) != 1
    # Dense noise has few lengths of gap. So has a period, which on one axis nothing else shows.
    is_uneven = gaps > max(3 - 5 * count // room, 1 if ranges[1:] else 2)
    return is_uneven and not is_strided and 2.5 < (flat[-1] - flat[0]) * count / room < 25


def pattern_of(whole: Profile, profiles: Callable[[list[Ranges]], list[Profile]]) -> Pattern:
    """Cut the mismatches into boxes. `profiles` reads the tensors once for all that it is given."""
    found = (_period(whole, axis) for axis in range(len(whole.ranges)))
    periods = tuple(each for each in found if each)
    done, fresh = list[Profile](), [whole]
    for _ in range(_ROUNDS):
        pieces: list[Ranges] = []
        fresh.sort(key=lambda each: each.mismatches)
        while fresh:
            own = fresh.pop()
            cut = _cut(own, MOST_BOXES - len(done) - len(pieces) - len(fresh))
            pieces += cut
            done += [] if cut else [own]
        if not pieces:
            break
        fresh = profiles(pieces)
    boxes = sorted((each.ranges, each.mismatches) for each in done + fresh)
    return Pattern(tuple(box for box, _ in boxes), tuple(n for _, n in boxes), periods)


@functools.lru_cache
def pattern_of_listed(points: tuple[Index, ...]) -> Pattern:
    """Return the pattern of a few mismatches, which are all known."""

    def profile(own: Numbers) -> Profile:
        lines = []
        for indices in own.T:
            at, counts = np.unique(indices, return_counts=True)
            lines.append(Line(at, counts, (at[:, None] == indices) @ (own.sum(axis=1) - indices)))
        return Profile(len(own), tuple((int(n.at[0]), int(n.at[-1])) for n in lines), lines)

    def within(box: Ranges) -> Profile:
        lows, highs = zip(*box, strict=True)
        return profile(every[((every >= lows) & (every <= highs)).all(axis=1)])

    every = np.array(points)
    return pattern_of(profile(every), lambda boxes: [*map(within, boxes)])


def _period(profile: Profile, axis: int) -> Period | None:
    at, (start, last) = profile.lines[axis].at, profile.ranges[axis]
    share = len(at) / (last - start + 1)
    if profile.lines[axis].width > 1 or share ** (profile.mismatches - 2) > _CHANCE:
        return None
    width = int((np.diff(at) > 1).argmax()) + 1
    step, nth = int(at[width]) - start, np.arange(len(at))
    repeats = len(at) > 2 * width and (at == start + nth // width * step + nth % width).all()
    return Period(axis, start, last, step, width) if repeats else None


def _cut(profile: Profile, most: int) -> list[Ranges]:
    """Return from two to `most` boxes that hold a box's mismatches, or none if it is to stay."""
    if profile.mismatches == volume(profile.ranges):
        return []
    ranges = profile.ranges
    for way in (_at_gaps, _at_steps):
        cuts = [
            (axis, line, after)
            for axis, line in enumerate(profile.lines)
            for after in way(profile, axis, most)
            if 0 < len(after) < most
        ]
        if cuts:
            axis, line, after = min(cuts, key=lambda each: len(each[2]))
            lows = [ranges[axis][0], *line.at[after + 1].tolist()]
            highs = [*(line.at[after] + line.width - 1).tolist(), ranges[axis][1]]
            sides = zip(lows, highs, strict=True)
            return [(*ranges[:axis], side, *ranges[axis + 1 :]) for side in sides]
    return []


def _at_gaps(profile: Profile, axis: int, most: int) -> Iterator[Numbers]:
    """Yield the bins that come before the gaps, unless there are too many of much the same size."""
    line, (low, high), count = profile.lines[axis], profile.ranges[axis], profile.mismatches
    if len(line.at) > high - low:
        return
    gaps = np.diff(line.at) - line.width
    (after,) = np.nonzero(count * (1 - gaps / (high - low + 1)) ** (count - 2) < _CHANCE)
    widest = after if len(after) < most else after[gaps[after] > np.sort(gaps[after])[-most]]
    if gaps[widest].sum() >= 0.75 * gaps[after].sum():
        yield widest


def _at_steps(profile: Profile, axis: int, most: int) -> Iterator[Numbers]:
    """Yield the bins after which the cross-section changes, as at the corner of a ragged edge."""
    line, (low, high) = profile.lines[axis], profile.ranges[axis]
    counts, section = line.counts, volume(profile.ranges) // (high - low + 1)
    if line.width > 1 or section < 4 or len(counts) <= high - low:
        return
    if 2 * counts.max() > section >= 16:
        is_dense = 4 * counts > 3 * section
        if (is_dense | (4 * counts < section)).all():
            yield np.flatnonzero(is_dense[1:] != is_dense[:-1])
    # By chance, few neighbours would be alike.
    after = np.flatnonzero((counts[1:] != counts[:-1]) | (line.sums[1:] != line.sums[:-1]))
    if 2 * (len(after) + 1) <= len(counts):
        yield after


def noun_of(axis: int, rank: int) -> str | None:
    """Return what an index of this axis is called, if it has a name."""
    if axis == rank - 1:
        return "column" if axis else "element"
    return "row" if rank == 2 else None


def format_period(period: Period, shape: Index) -> str:
    """Write it as in "every 64th column, from 63"."""
    axis, start, last, step, width = period
    noun = noun_of(axis, len(shape))
    if width > 1:
        text = f"{width} {f'{noun}s' if noun else f'indices of axis {axis}'} in every {step}"
    else:
        suffix = "th" if step % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(step % 10)
        text = f"every {step}{suffix or 'th'} {noun or f'index of axis {axis}'}"
    return f"{text}, from {start}" + f" to {last}" * (last + step - width + 1 < shape[axis])


def format_box(box: Ranges, shape: Index) -> str:
    """Write it as NumPy indexes it, as in "[16:32, :]"."""
    sides = (
        ":" if high - low + 1 == size else f"{low}:{high + 1}" if high > low else str(low)
        for (low, high), size in zip(box, shape, strict=True)
    )
    return f"[{', '.join(sides)}]"
