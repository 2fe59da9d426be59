"""Which elements of a weight each of its scales covers."""

import math
from collections.abc import Collection
from typing import NamedTuple

from akg_compare.verify.formats.blocks import Shape
from akg_compare.verify.formats.tensors import UnreadableError


class Grid(NamedTuple):
    """For each axis of a weight: the number of scales, and the elements that one covers."""

    cells: Shape
    steps: Shape


def grid_of(shape: Shape, scales: Shape, blocks: Collection[Shape]) -> Grid:
    """Lay scales over a weight. `blocks` are the sizes that its config gives, on the last axes.

    >>> grid_of((300, 256), (3, 2), [(128, 128)]).steps, grid_of((6, 6), (6,), []).steps
    ((128, 128), (1, 6))
    """
    cells = _lined_up(shape, scales)
    problem = f"has the shape {shape} and scales of the shape {scales}"
    if cells is None or (0 in cells and 0 not in shape):
        raise UnreadableError(f"{problem}, which do not line up; save a scale for each block")
    if all(count in (1, size) for count, size in zip(cells, shape, strict=True)) or 0 in shape:
        return Grid(cells, tuple(n if c == 1 else 1 for c, n in zip(cells, shape, strict=True)))
    if not blocks:
        if any(size % count for size, count in zip(shape, cells, strict=True)):
            fix = 'put the model\'s config.json, with "quantization_config", in its folder'
            raise UnreadableError(f"{problem}, which do not divide it, and no block size; {fix}")
        return Grid(cells, tuple(size // count for size, count in zip(shape, cells, strict=True)))
    padded = (((1,) * len(shape) + block)[-len(shape) :] for block in blocks)
    fitting = {
        tuple(map(min, steps, shape))
        for steps in padded
        if tuple(-(-size // step) for size, step in zip(shape, steps, strict=True)) == cells
    }
    if len(fitting) != 1:
        given = f"the block sizes in config.json ({', '.join(map(spelled, sorted(blocks)))})"
        count = "several" if fitting else "none"
        raise UnreadableError(f"{problem}, which fit {count} of {given}; correct that file")
    return Grid(cells, fitting.pop())


def grid_along(shape: Shape, scales: Shape, axes: Shape, block: int) -> Grid:
    """Lay scales along the axes that a graph or a layer gives. See `Scaling`.

    >>> grid_along((6, 6), (6,), (-1,), 0).cells, grid_along((6, 6), (2, 6), (0,), 4).steps
    ((1, 6), (4, 1))
    """
    if all(-len(shape) <= axis < len(shape) for axis in axes):
        axes = tuple(axis % len(shape) for axis in axes)
        if block > 0:
            steps = tuple(block if n in axes else 1 for n in range(len(shape)))
            if scales == tuple(-(-n // step) for n, step in zip(shape, steps, strict=True)):
                return Grid(scales, steps)
        else:
            # An LSTM has scales for each direction, and may have them for each channel too.
            axes = axes[: len(scales)]
            if [n for n in scales if n != 1] == [shape[n] for n in axes if shape[n] != 1]:
                cells = tuple(size if n in axes else 1 for n, size in enumerate(shape))
                return grid_of(shape, cells, ())
    problem = f"has the shape {shape} and scales of the shape {scales} along the axes {axes}"
    raise UnreadableError(f"{problem}, which do not line up; export it again")


def spelled(block: Shape) -> str:
    return "x".join(map(str, block))


def _lined_up(shape: Shape, scales: Shape) -> Shape | None:
    """Give the scales the weight's rank. Of two axes that fit, the first is taken."""
    if math.prod(scales) == 1:
        return (1,) * len(shape)
    if len(scales) == len(shape) + 2 > 3 and scales[-3] == scales[-1] == 1:
        # ModelOpt keeps the axes within a block.
        return (*scales[:-3], scales[-2])
    ones = (1,) * (len(shape) - len(scales))
    if len(scales) == len(shape) or scales == shape[: len(scales)]:
        return scales + ones
    if ones and scales == shape[: len(scales) - 1] + shape[-1:]:
        return scales[:-1] + ones + scales[-1:]
    return None
