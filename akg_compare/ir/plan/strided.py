"""An array without its address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.plan.layout import dense_strides
from akg_compare.ir.shapes.dims import Shape


class View(NamedTuple):
    """A dtype, a shape and strides. Strides count real numbers: two to a complex element."""

    dtype: str
    shape: Shape
    strides: Shape

    @classmethod
    def dense(cls, dtype: str, shape: Sequence[object], order: Sequence[int] | None = None) -> View:
        """Return the view of an array with no gaps, in C order unless `order` is given."""
        order = range(len(shape)) if order is None else order
        return cls(dtype, tuple(shape), dense_strides(shape, order, dtypes.width(dtype)))

    @classmethod
    def strided(cls, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> View:
        """Return the view of an array whose strides count whole elements."""
        return cls(dtype, tuple(shape), tuple([stride * dtypes.width(dtype) for stride in strides]))

    @classmethod
    def of_bytes(cls, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> View:
        """Return the view of an array whose strides count bytes."""
        unit = dtypes.itemsize(dtypes.part_of(dtype))
        return cls(dtype, tuple(shape), tuple([stride // unit for stride in strides]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether it is in C order with no gaps."""
        axes = zip(self.shape, self.strides, View.dense(*self[:2]).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def may_overlap_itself(self) -> bool:
        reach, axes = 0, zip(map(abs, self.strides), self.shape, strict=True)
        for stride, size in sorted(axes):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False

    @property
    def element_strides(self) -> tuple[int, ...]:
        return tuple(stride // dtypes.width(self.dtype) for stride in self.strides)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        unit = dtypes.itemsize(dtypes.part_of(self.dtype))
        return tuple(stride * unit for stride in self.strides)
