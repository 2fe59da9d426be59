"""Pairing the tensors that names leave over, by samples of their values."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from akg_compare.api.extension import Array, astype, may_be_annotated, to_host, unwatched
from akg_compare.errors import DTypeError
from akg_compare.verify.formats.blocks import Block, Boxes
from akg_compare.verify.formats.tensors import OpaqueTensor, StoredTensor
from akg_compare.verify.models.leaves import Shape, shape_of, transpose_to, transposed_shapes
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import Match
from akg_compare.verify.models.streaming import measure_stored
from akg_compare.verify.tensors.operands import tensor

# Samples match within this relative distance, which 2-bit weights meet. Chance would meet it too
# in a few elements.
_NEAR, _NEAR_IF_FEW, _FEW = 0.5, 0.02, 16
_BOX_ROWS, _BOX_ELEMENTS = 8, 128
_NEIGHBOURS = 8
# Tensors whose samples are equal are compared whole, up to this many for each.
MOST_TIES = 64
_HUGE = 1e100

Sample = NDArray[np.float64]


class _Oriented(NamedTuple):
    """A tensor of the actual side, one way round."""

    name: str
    is_transposed: bool
    leaf: Leaf
    sample: Sample
    candidates: "_Candidates"


def match(actual: Mapping[str, Leaf], expected: Mapping[str, Leaf]) -> Iterator[tuple[Match, Leaf]]:
    """Yield each pair, the nearest first, with the actual tensor as it lines up."""
    shaped: dict[object, dict[str, Leaf]] = defaultdict(dict)
    for name, leaf in expected.items():
        shaped[_kind(leaf)][name] = leaf
    by_kind: dict[object, _Candidates] = {}
    forms = []
    for name, leaf in actual.items():
        for is_transposed, own in [
            (False, leaf),
            *((True, transpose_to(leaf, n)) for n in transposed_shapes(leaf)),
        ]:
            if (kind := _kind(own)) in shaped and (sample := _sample(own)) is not None:
                by_kind[kind] = by_kind.get(kind) or _Candidates(shaped[kind])
                forms.append(_Oriented(name, is_transposed, own, sample, by_kind[kind]))
    alike = Counter((id(form.candidates), form.sample.tobytes()) for form in forms)
    queue = [(0.0, 0.0, form.is_transposed, number) for number, form in enumerate(forms)]
    heapq.heapify(queue)
    done = set()
    while queue:
        *known, is_transposed, number = heapq.heappop(queue)
        if (form := forms[number]).name in done:
            continue
        distance, places = form.candidates.nearest(form.sample)
        if not places:
            continue
        is_tie = places[1:] or alike[id(form.candidates), form.sample.tobytes()] > 1
        is_due = is_tie and distance <= known[0]
        error, place = form.candidates.best(places, form.leaf) if is_due else (0.0, places[0])
        if [distance, error] > known:
            # Others go first if they are nearer, and may take its choice.
            heapq.heappush(queue, (distance, error, is_transposed, number))
        else:
            done.add(form.name)
            yield Match(form.name, form.candidates.take(place), bool(is_transposed)), form.leaf


def interchangeable(shapes: Mapping[str, Shape]) -> set[str]:
    """Return the tensors that would have met as well in another's place, or the other way round."""
    sizes = {name: tuple(sorted(shape)) for name, shape in shapes.items()}
    counts = Counter(sizes.values())
    square = {n for n, own in shapes.items() if own[1:] and own[-1] == own[-2] > 1}
    return square | {name for name in shapes if counts[sizes[name]] > 1}


class _Candidates:
    """The expected tensors of one shape, sorted by a projection that bounds distances below."""

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        samples = {name: n for name, leaf in leaves.items() if (n := _sample(leaf)) is not None}
        keys = {name: _projection(sample) for name, sample in samples.items()}
        self._leaves, self._names = leaves, sorted(keys, key=keys.__getitem__)
        self._keys = np.array([keys[name] for name in self._names])
        self._samples = np.array([samples[name] for name in self._names])
        self._is_taken = np.zeros(len(keys), bool)

    def nearest(self, sample: Sample) -> tuple[float, list[int]]:
        """Return the least relative distance, and the places of the free tensors that have it."""
        if not self._names:
            return math.inf, []
        key, size = _projection(sample), math.hypot(*sample.tolist())
        reach = size * (_NEAR if len(sample) >= 2 * _FEW else _NEAR_IF_FEW)
        middle = int(self._keys.searchsorted(key))
        around = slice(max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS)
        radius = min(reach, self._search(sample, around)[0]) * (1 + 1e-9) + size * 1e-12
        ends = self._keys.searchsorted(key - radius), self._keys.searchsorted(key + radius, "right")
        distance, places = self._search(sample, slice(*map(int, ends)))
        return (distance / (size or 1), places) if distance <= reach else (math.inf, [])

    def best(self, places: Sequence[int], leaf: object) -> tuple[float, int]:
        """Return the least error of a whole tensor against those at these places, and the place."""
        best = math.inf, places[0]
        for place in places:
            other = _numbers(self._leaves[self._names[place]])
            report = measure_stored(_numbers(leaf), other, (None, None, True))
            best = min(best, (report.rmse + report.nan_mismatches * _HUGE, place))
            if not report.unequal:
                break
        return best

    def take(self, place: int) -> str:
        """Return a tensor's name. It is then no longer free."""
        self._is_taken[place] = True
        return self._names[place]

    def _search(self, sample: Sample, window: slice) -> tuple[float, list[int]]:
        if window.start >= window.stop:
            return math.inf, []
        least, places = _closest(None, (self._samples[window], self._is_taken[window], sample))
        return math.sqrt(least), [window.start + each for each in places[:MOST_TIES].tolist()]


def _closest_rows(samples: Sample, is_taken: Array, sample: Sample) -> tuple[Array, Array]:
    squares = np.where(is_taken, np.inf, np.square(samples - sample).sum(axis=1))
    return squares.min(), np.flatnonzero(squares == squares.min())


_closest = unwatched(_closest_rows, ("samples", "is_taken", "sample"))


def _kind(leaf: object) -> tuple[object, ...]:
    return shape_of(leaf), leaf.stored_dtype if isinstance(leaf, OpaqueTensor) else None


def _numbers(leaf: object) -> Leaf:
    return leaf.data if isinstance(leaf, OpaqueTensor) else leaf


def _projection(sample: Sample) -> float:
    return math.fsum(sample.tolist()) / math.sqrt(len(sample))


def _sample(leaf: object) -> Sample | None:
    """Return both parts of the numbers at a tensor's two ends and its middle, or None if none."""
    shape = shape_of(leaf := _numbers(leaf))
    if shape is None or may_be_annotated(leaf):
        return None
    if 0 in shape:
        return np.zeros(1)
    boxes = _boxes(shape)
    try:
        if isinstance(leaf, StoredTensor):
            parts = [each.astype("complex128") for each in leaf.read(Boxes.of(shape, boxes))]
        else:
            parts = [to_host(astype(tensor(leaf, "it")[box], "complex128")) for box in boxes]
    except DTypeError:
        return None
    numbers = np.concatenate([np.ravel(part) for part in parts]).view("float64")
    return np.clip(np.nan_to_num(numbers), -_HUGE, _HUGE)


def _boxes(shape: Shape) -> list[Block]:
    sides: list[int] = []
    for size in reversed(shape):
        room = _BOX_ELEMENTS // math.prod(sides)
        sides.insert(0, min(size, room // _BOX_ROWS if shape[1:] and not sides else room))
    free = [size - side for size, side in zip(shape, sides, strict=True)]
    corners = dict.fromkeys(tuple(each * half // 2 for each in free) for half in range(3))
    return [tuple(slice(n, n + side) for n, side in zip(at, sides, strict=True)) for at in corners]
