"""The figures of one tensor, from one pass of one kernel over each block."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import Node, Op, Rule, convert, parts, reduce, select
from akg_compare.verify.check.limits import Limits, limits_of, working_dtype
from akg_compare.verify.formats import fnuz
from akg_compare.verify.formats.tensors import StoredTensor
from akg_compare.verify.models.streaming import stored_blocks
from akg_compare.verify.tensors.operands import unravel
from akg_compare.verify.tensors.report import Index


class Statistics(NamedTuple):
    """`min` and `max` are of the finite values. A bad one is NaN, is infinite, or overflows."""

    nan: int = 0
    inf: int = 0
    overflow: int = 0
    underflow: int = 0
    min: Any = None
    max: Any = None
    first_bad: tuple[Index, Any] | None = None

    def plus(self, other: "Statistics") -> "Statistics":
        counts = map(operator.add, self[:4], other[:4])
        ends = (
            best((each for each in pair if each is not None), default=None)
            for best, *pair in zip((min, max, min), self[4:], other[4:], strict=True)
        )
        return Statistics(*counts, *ends)


def _figures(_: None, values: Node, low: Node, high: Node, tiny: Node) -> list[Node]:
    """Return the least and the most, the first bad place, and the counts that can be above 0."""
    own = [convert(part, low.dtype) for part in parts(values)]

    def some(test: Callable[[Node], Node]) -> Node:
        return functools.reduce(operator.or_, map(test, own))

    def every(test: Callable[[Node], Node]) -> Node:
        return functools.reduce(operator.and_, map(test, own))

    least, most = (functools.reduce(best, own) for best in (Node.minimum, Node.maximum))
    is_outside = some(lambda part: (part < low) | (part > high))
    if low.dtype in dtypes.FLOATS:
        is_finite = every(lambda part: abs(part) < math.inf)
        least, most = select(is_finite, least, math.inf), select(is_finite, most, -math.inf)
        is_bad = is_outside | ~is_finite
        masks = [
            some(lambda part: part.apply(Op.ISNAN)),
            some(lambda part: abs(part).equals(math.inf)),
            is_outside & is_finite,
            some(lambda part: abs(part) > 0) & every(lambda part: abs(part) <= tiny),
        ]
    else:
        is_bad, masks = is_outside, [is_outside]
    found = reduce("_lowest", least), reduce("_highest", most)
    return [*found, reduce("_argmax", is_bad.cast("uint32")), *(reduce("count", n) for n in masks)]


_KERNEL = Rule("values low high tiny", _figures)


def statistics_of(
    tensor: StoredTensor, target: str | None, advance: Callable[[int], None]
) -> Statistics:
    """Read a tensor once. `advance` is told of the elements as they are done."""
    limits = _limits(tensor.layout.dtype, target)
    total = None
    for start, values in () if 0 in tensor.layout.shape else stored_blocks(tensor):
        least, most, place, *counts = (
            n.tolist() for n in _KERNEL.call(None, None, fnuz.decoded(values), *limits)
        )
        first_bad = None
        if place[0]:
            index = unravel(place[1], values.shape)
            first_bad = tuple(map(operator.add, start, index)), values[index].item()
        if least > most:
            least = most = None
        nan, inf, overflow, underflow = counts if counts[1:] else (0, 0, counts[0], 0)
        found = Statistics(nan, inf, overflow, underflow, least, most, first_bad)
        total = total.plus(found) if total else found
        advance(values.size)
    return total or Statistics()


@functools.cache
def _limits(dtype: np.dtype[np.generic], target: str | None) -> Limits:
    return limits_of(working_dtype(dtype.name), target)
