"""Sorts and partitions, which are traced if the function reads only a few ranks of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

from akg_compare import dtypes
from akg_compare.errors import BoundsError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import dtype_of, rank_of, size
from akg_compare.frontend.storage import Path, Storage
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import RetraceReason, trace
from akg_compare.frontend.values import (
    Integer,
    Operand,
    Traced,
    fresh,
    library_of,
    number,
    plain,
    refusal_of,
)
from akg_compare.ir import nodes, selections, topk
from akg_compare.ir.nodes import Node
from akg_compare.ir.shapes import sizes, views
from akg_compare.ir.shapes.dims import Size

# Each rank takes passes of its own, so a sort is quicker than more of them.
_MOST_RANKS = 8
_OF_TORCH = (*dtypes.SIGNED, "uint8", "float16", "bfloat16", "float32", "float64")
OF_NUMPY = ("bool", *dtypes.INTEGERS, "float16", "float32", "float64")
# Gives the rank that stands at a place of the result, or None if the library does not say.
_RankAt = Callable[[Size], Size | None]


class Sorted(Storage):
    """An array in order along an axis. A view of one place on that axis reads only that rank."""

    def __init__(self, whole: Node, like: Node, x: Node, axis: int, rank_at: _RankAt) -> None:
        super().__init__(trace(), whole)
        self._like, self._x, self._axis, self._rank_at = like, x, axis, rank_at
        self._ranks: dict[str, Node] = {}

    def read(self, path: Path, since: Node) -> Node:
        place = self._place_of(path) if self.node is self.first else None
        rank = None if place is None else self._rank_at(place)
        if (
            rank is None
            or self.trace.is_found(rank)
            or len({*self._ranks, str(rank)}) > _MOST_RANKS
        ):
            return super().read(path, since)
        found = self._ranks.setdefault(str(rank), topk.at_rank(self._x, rank, self._axis))
        return functools.reduce(selections.viewed, path, nodes.spread(found, self._like))

    def _place_of(self, path: Path) -> Size | None:
        """Return the one place on the axis that a view sees, if it sees no other."""
        shape = self.trace.shape_of(self._like)
        index = views.along(self._axis, shape[self._axis])
        for viewing in path:
            seen = viewing.of(shape)
            if seen.merged:
                break
            index, shape = index.after(seen.source), seen.shape
            if all(_are_equal(shape[axis], 1) for axis, _ in index.moves):
                return index.start
        return None


def _are_equal(one: Size, other: Size) -> bool:
    return not trace().value_of(sizes.differs(one, other), 1)


def _unknown(name: str, like: Node, dtype: str) -> Node:
    """Return an array that no kernel gives. If a result needs it, the next trace stops here."""
    own, marker = trace(), nodes.blank((), dtype)
    hint = RetraceReason.UNKNOWN, str(len(own.unknown))
    if hint in own.hints:
        raise TraceError(refusal_of(name))
    own.unknown[marker] = hint, refusal_of(name)
    return nodes.spread(marker, like)


def _line(name: str, a: Operand, axis: Integer | None, is_stable: object) -> tuple[Node, int, Size]:
    """Return what is sorted, the axis, and its size."""
    is_torchs, dtype = name.startswith("torch"), dtype_of(a)
    # A stable sort says which of 0.0 and -0.0 stands where.
    is_taken = dtype in (_OF_TORCH if is_torchs else OF_NUMPY) and rank_of(a)
    if not is_taken or (plain(is_stable) and dtype in dtypes.FLOATS):
        raise TraceError(refusal_of(name))
    a, axis = common.along(a, axis)
    return a._node, axis, trace().shape_of(a._node)[axis]


def _within(name: str, k: Integer, least: Size, most: Size) -> Size:
    own, k = trace(), size(k, name)
    if own.value_of(sizes.is_positive(sizes.larger(least - k, k - most)), 0):
        k, least, most = map(own.value_of, (k, least, most))
        raise BoundsError(f"{name} is {k}, which the axis does not have; give {least} to {most}")
    return k


def _sorted(name: str, x: Node, axis: int, rank_at: _RankAt) -> Traced:
    return Traced(Sorted(_unknown(name, x, x.dtype), x, x, axis, rank_at))


def pair(name: str, values: Traced, like: Node) -> object:
    """Among equal elements, torch's choice of index is its own."""
    indices = fresh(_unknown(f"an index of torch.{name}", like, "int64"))
    return getattr(sys.modules["torch"].return_types, name)((values, indices))


@spelled("Order statistics", "np.sort")
def _sort(
    a: Operand, axis: Integer | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Traced:
    is_stable = stable or kind not in (None, "quicksort", "heapsort")
    x, axis, _ = _line("np.sort", a, axis, is_stable)
    return _sorted("np.sort", x, axis, lambda place: place)


@spelled("Order statistics", "np.partition")
def _partition(a: Operand, kth: Integer, axis: Integer | None = -1) -> Traced:
    x, axis, count = _line("np.partition", a, axis, False)
    given = (_within("kth", each, -count, count - 1) for each in common.listed(kth))
    settled = [views.Indexed((each,)).of((count,)).source[0].start for each in given]
    return _sorted(
        "np.partition", x, axis, lambda at: at if any(_are_equal(at, n) for n in settled) else None
    )


def _from_an_end(count: Size, is_descending: bool) -> _RankAt:
    return lambda place: sizes.minus(count - 1, place) if is_descending else place


@spelled("torch", "torch.sort")
def _torch_sort(
    input: Traced, dim: Integer = -1, descending: bool = False, *, stable: bool = False
) -> object:
    x, axis, count = _line("torch.sort", input, dim, stable)
    values = _sorted("torch.sort", x, axis, _from_an_end(count, plain(descending)))
    return pair("sort", values, x)


@spelled("torch", "tensor.sort")
def _sort_method(x: Traced, *arguments: Integer, **keywords: bool) -> object:
    # An array's method of this name sorts it in place.
    if library_of(x).name != "torch":
        raise TraceError(refusal_of(".sort"))
    return _torch_sort(x, *arguments, **keywords)


@spelled("torch", "torch.kthvalue tensor.kthvalue")
def _kthvalue(input: Traced, k: Integer, dim: Integer = -1, keepdim: bool = False) -> object:
    x, axis, count = _line("torch.kthvalue", input, dim, False)
    place = (*[common.ALL] * axis, number(_within("k", k, 1, count) - 1), *[None] * plain(keepdim))
    values = _sorted("torch.kthvalue", x, axis, lambda at: at)[(*place, ...)]._node
    return pair("kthvalue", fresh(values), values)


@spelled("torch", "torch.topk tensor.topk")
def _torch_topk(
    input: Traced, k: Integer, dim: Integer = -1, largest: bool = True, sorted: bool = True
) -> object:
    x, axis, count = _line("torch.topk", input, dim, False)
    own, kept, largest = trace(), _within("k", k, 0, count), plain(largest)
    like = topk.leading(x, kept, axis)
    rank_at = _from_an_end(count, largest) if plain(sorted) else lambda _: None
    is_fixed = plain(sorted) and not any(map(own.is_found, own.shape_of(x)))
    if is_fixed and (known := own.value_of(kept, -1)) >= 0:
        whole, _ = topk.topk(x, own, known, axis, largest)
    else:
        whole = _unknown("torch.topk", like, x.dtype)
    return pair("topk", Traced(Sorted(whole, like, x, axis, rank_at)), like)
