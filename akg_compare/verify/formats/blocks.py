"""Cutting a tensor into blocks that are cheap to read and small enough to copy."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Block = tuple[slice, ...]
Order = Literal["C", "F"]


@dataclass(frozen=True)
class Blocks:
    """The boxes of at most `limit` elements that cover a shape.

    With an `order`, they follow each other in storage of that order. With None they are close to
    cubes, so that storage of either order is read in long runs.

    >>> [(rows.start, columns.start) for rows, columns in Blocks((2, 4), "C", limit=2)]
    [(0, 0), (0, 2), (1, 0), (1, 2)]
    """

    shape: tuple[int, ...]
    order: Order | None
    limit: int

    @property
    def is_single(self) -> bool:
        """Whether one block is the whole tensor."""
        return math.prod(self.shape) <= self.limit

    def __iter__(self) -> Iterator[Block]:
        if self.is_single:
            yield tuple(slice(0, length) for length in self.shape)
        elif self.order == "F":
            yield from (block[::-1] for block in Blocks(self.shape[::-1], "C", self.limit))
        else:
            steps = self._slab() if self.order == "C" else self._cube()
            cuts = [
                [slice(start, min(start + step, length)) for start in range(0, length, step)]
                for length, step in zip(self.shape, steps, strict=True)
            ]
            yield from itertools.product(*cuts)

    def _slab(self) -> list[int]:
        steps: list[int] = []
        room = self.limit
        for length in reversed(self.shape):
            steps.insert(0, min(length, room))
            room //= steps[0]
        return steps

    def _cube(self) -> list[int]:
        steps = list(self.shape)
        while math.prod(steps) > self.limit:
            longest = steps.index(max(steps))
            steps[longest] = (steps[longest] + 1) // 2
        return steps


def shape_of(block: Block) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in block)


@dataclass(frozen=True)
class Boxes(Blocks):
    """Chosen boxes of a shape, which need not cover it. `limit` is the size of the largest."""

    boxes: tuple[Block, ...] = ()

    @classmethod
    def of(cls, shape: tuple[int, ...], boxes: Iterable[Block]) -> "Boxes":
        own = tuple(boxes)
        return cls(shape, None, max((math.prod(shape_of(box)) for box in own), default=0), own)

    @property
    def is_single(self) -> bool:
        return False

    def __iter__(self) -> Iterator[Block]:
        return iter(self.boxes)
