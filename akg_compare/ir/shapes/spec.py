"""The description of a tensor that has no data yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from akg_compare.dtypes import name_of
from akg_compare.errors import ShapeError
from akg_compare.ir.shapes.dims import MAX_SIZE, Dim, Size, SizeExpr, dim, is_integer
from akg_compare.ir.shapes.rules import MAX_RANK


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Spec:
    """A shape and a dtype. A name in the shape is a size that is known only at run time.

    Two specs are equal when they are written the same way.

    >>> image = ac.Spec(("h", "w", 3), np.uint8)
    >>> image
    Spec(('h', 'w', 3), 'uint8')
    >>> image.shape[0] * image.shape[1]
    h * w
    """

    shape: tuple[Size, ...]
    dtype: str

    def __init__(self, shape: Sequence[Size | str] | Size | str, dtype: object) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", name_of(dtype, "Spec"))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        shape = tuple((size.name or size) if isinstance(size, Dim) else size for size in self.shape)
        return f"Spec({shape}, {self.dtype!r})"

    def _key(self) -> tuple[str, ...]:
        # As text, because comparing two different Dims would ask the prover.
        return (self.dtype, *map(str, self.shape))


def _checked_shape(shape: Any) -> tuple[Size, ...]:
    if isinstance(shape, str | Dim) or is_integer(shape):
        shape = (shape,)
    is_vector = isinstance(shape, np.ndarray) and shape.ndim == 1
    if not (is_vector or isinstance(shape, Sequence)) or isinstance(shape, bytes):
        given = type(shape).__name__
        raise ShapeError(f"shape must be a tuple of sizes, such as ('n', 3), not {given}")
    if len(shape) > MAX_RANK:
        raise ShapeError(f"shape has {len(shape)} axes; merge some to have at most {MAX_RANK}")
    return tuple(_checked_size(size, axis) for axis, size in enumerate(shape))


def _checked_size(size: SizeExpr, axis: int) -> Size:
    if isinstance(size, Dim):
        return size
    if isinstance(size, str):
        return dim(size)
    if not is_integer(size) or not 0 <= size <= MAX_SIZE:
        raise ShapeError(
            f"axis {axis} of shape is {size!r}; give a whole number from 0 to 2**63 - 1, "
            "or a name such as 'n' for a size known only at run time"
        )
    return int(size)
