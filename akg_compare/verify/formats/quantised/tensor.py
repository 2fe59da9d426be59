"""A weight that is multiplied by its scales as it is read."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from akg_compare.api.extension import unwatched
from akg_compare.verify.formats import fnuz
from akg_compare.verify.formats.blocks import Block, Blocks, Boxes, Shape, shape_of
from akg_compare.verify.formats.quantised.grids import Grid
from akg_compare.verify.formats.tensors import BlockData, ByteLayout, StoredTensor

# Up to this many scales are read at once.
_FEW_SCALES = 1 << 16
_Index = tuple[slice | EllipsisType, ...]


def _factor(scales: np.ndarray) -> np.ndarray:
    if scales.dtype != np.uint8:
        return scales.astype(np.float32)
    # E8M0 is a bare exponent. Its 0 is 2**-127, a subnormal, and its 255 is NaN.
    top_bit = ((scales == 0) | (scales == 255)).astype(np.uint32) << 22
    return (scales.astype(np.uint32) << 23 | top_bit).view(np.float32)


def _scaled(weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return weight.astype(np.float32) * _factor(scales)


def _shifted(weight: np.ndarray, scales: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    return (weight.astype(np.float32) - zero_points.astype(np.float32)) * _factor(scales)


def _divided(weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return weight.astype(np.float32) / scales.astype(np.float32)


# By the number of tensors beside the weight, and whether the scales divide it.
_KERNELS = {
    (1, False): unwatched(_scaled, ("weight", "scales")),
    (2, False): unwatched(_shifted, ("weight", "scales", "zero_points")),
    (1, True): unwatched(_divided, ("weight", "scales")),
}


class _Run(NamedTuple):
    """Cells of one length along an axis of a block, and the axes in which they broadcast."""

    elements: slice
    cells: slice
    element_axes: Shape
    cell_axes: Shape


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    """`(weight - zero points) * scales`, or `weight / scales`, in float32."""

    weight: StoredTensor
    # The scales, then the zero points if there are any.
    beside: tuple[StoredTensor, ...]
    grid: Grid
    divides: bool

    @classmethod
    def of(
        cls, weight: StoredTensor, beside: list[StoredTensor], grid: Grid, divides: bool = False
    ) -> "ScaledTensor":
        order = weight.layout.order or "C"
        layout = ByteLayout.packed(weight.layout.shape, np.dtype(np.float32), order)
        return cls(weight.source, layout, weight, tuple(beside), grid, divides)

    @property
    def stored_dtype(self) -> str:
        return f"scaled {self.weight.stored_dtype}"

    def whole(self) -> np.ndarray:
        result = np.empty(self.layout.shape, np.float32, self.layout.order)
        beside = [each.whole().reshape(self.grid.cells) for each in self.beside]
        self._multiply(
            tuple(slice(0, n) for n in result.shape), result, self.weight.whole(), beside
        )
        return result

    def read(self, blocks: Blocks) -> BlockData:
        buffer = np.empty(min(blocks.limit, math.prod(blocks.shape)), np.float32)
        with ExitStack() as stack:
            readers = [self.weight.read(blocks), *(self._cells(n, blocks) for n in self.beside)]
            streams = [stack.enter_context(closing(each)) for each in readers]
            for block, weight, *beside in zip(blocks, *streams, strict=True):
                result = buffer[: weight.size].reshape(shape_of(block), order=self.layout.order)
                self._multiply(block, result, weight, beside)
                yield result

    def _cells(self, tensor: StoredTensor, blocks: Blocks) -> BlockData:
        """Yield the scales, or the zero points, that each block touches."""
        cells, steps = self.grid
        boxes = (tuple(map(_touched, block, steps)) for block in blocks)
        if tensor.layout.shape == cells and math.prod(cells) > _FEW_SCALES:
            yield from tensor.read(Boxes.of(cells, boxes))
        else:
            whole = tensor.whole().reshape(cells)
            yield from (np.asarray(whole[box]) for box in boxes)

    def _multiply(
        self, block: Block, result: np.ndarray, weight: np.ndarray, beside: list[np.ndarray]
    ) -> None:
        if not result.size:
            return
        weight, *beside = map(fnuz.decoded, (weight, *beside))
        for runs in itertools.product(*map(_runs, block, self.grid.steps)):
            elements: _Index = (*(run.elements for run in runs), ...)
            cells: _Index = (*(run.cells for run in runs), ...)
            shape = [size for run in runs for size in run.element_axes]
            spread = [size for run in runs for size in run.cell_axes]
            # Splitting an axis never copies.
            out, values = (each[elements].reshape(shape) for each in (result, weight))
            kernel = _KERNELS[len(beside), self.divides]
            kernel(out, (values, *(each[cells].reshape(spread) for each in beside)))


def _touched(side: slice, step: int) -> slice:
    step = step or 1
    return slice(side.start // step, -(-side.stop // step))


def _runs(side: slice, step: int) -> Iterator[_Run]:
    """Cut a block's side into the end of a cell, whole cells, and the start of one."""
    start = side.start
    while start < side.stop:
        length = min(step - start % step, side.stop - start)
        count = (side.stop - start) // step if length == step else 1
        element, cell = start - side.start, start // step - side.start // step
        places = slice(element, element + count * length), slice(cell, cell + count)
        axes = [pair for pair in ((count, count), (length, 1)) if pair[0] > 1]
        yield _Run(*places, tuple(n for n, _ in axes), tuple(n for _, n in axes))
        start += count * length
