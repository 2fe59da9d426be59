"""Where a tensor of a kernel lies in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from akg_compare import dtypes
from akg_compare.te.tir.expressions import Expr, int64

# The strides at which a vector is loaded whole, or by shuffles.
VECTOR_STRIDES = (1, -1, *range(2, 9))


@dataclass(frozen=True)
class Memory:
    """A tensor's place: the frame's pointer `slot`, then `start`, then a stride for each loop.

    `width` is 2 for a `part` of a complex array, else 1. For the operand of a reduction this is the
    place of the result, or its own flat index if the result is bits or a place.
    """

    slot: int
    dtype: str
    part: int
    width: int
    start: Expr
    strides: tuple[Expr, ...]
    is_dense: bool
    # Whether an element is its own index, so that nothing is loaded.
    is_position: bool = False

    def has_stride(self, axis: int, stride: int) -> bool:
        """Say whether the stride on an axis is compiled in, and is this one."""
        return isinstance(self.strides[axis], int) and self.strides[axis] == stride

    def index(self, at: Sequence[Expr]) -> Expr:
        """Return where the element at these coordinates is, counted from the pointer."""
        moves = (each * stride for each, stride in zip(at, self.strides, strict=True))
        return sum(moves, start=int64(self.start))

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    @property
    def is_contiguous(self) -> bool:
        """Whether one load takes a whole vector of it, along the innermost loop."""
        return self.is_position or any(self.has_stride(-1, step) for step in (0, *VECTOR_STRIDES))

    @property
    def is_transposed(self) -> bool:
        """Whether it is contiguous across the innermost loop instead of along it."""
        has_rows = len(self.strides) > 1 and self.has_stride(-2, self.width)
        return has_rows and not self.is_position and not isinstance(self.strides[-1], int)
