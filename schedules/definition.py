"""What a schedule is given: a function made from TE, and where its tensors lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from akg_compare import dtypes

# The annotation by which a reduction's block says which reduction it is.
SINK = "akg.sink"
# The prefix of the packed functions that a user's TE calls to raise an error.
RAISE = "akg_compare.raise_"
# The block that all elementwise stages are inlined into.
ELEMENT = "element"
# The strides at which a vector is loaded whole, or by one shuffle.
VECTOR_STRIDES = (1, -1, 2)


@dataclass(frozen=True)
class Memory:
    """A tensor's place: the frame's pointer `slot`, then `offset`, then a stride for each axis.

    `width` is 2 for a part of a complex array, else 1. For the operand of a reduction this is the
    place of the result; for `packbits` and `argmax` the strides give the flat index.
    """

    slot: int
    dtype: str
    offset: int
    width: int
    strides: tuple[Any, ...]
    is_dense: bool

    def has_stride(self, axis: int, stride: int) -> bool:
        """Say whether the stride on an axis is compiled in, and is this one."""
        return isinstance(self.strides[axis], int) and self.strides[axis] == stride

    def index(self, at: Sequence[Any]) -> Any:
        """Return where the element at these coordinates is, counted from the pointer."""
        moves = (each * stride for each, stride in zip(at, self.strides, strict=True))
        return sum(moves, start=tirx.const(self.offset, "int64"))

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    @property
    def is_transposed(self) -> bool:
        """Whether it is contiguous across the innermost loop instead of along it."""
        has_rows = len(self.strides) > 1 and self.has_stride(-2, self.width)
        return has_rows and not isinstance(self.strides[-1], int)


class Definition(NamedTuple):
    """A kernel before scheduling. Its frame is a pointer for each slot, then `words`.

    `memory` and `sinks` go by buffer name. Inlining fills in `sinks`: what becomes of each buffer
    that the element block writes, which is `store` or a reduction.
    """

    func: Any
    extents: tuple[Any, ...]
    memory: dict[str, Memory]
    words: tuple[Any, ...]
    # Whether a result has an input's dtype, so that `out=` could be that very input.
    may_be_in_place: bool
    sinks: dict[str, str] = {}  # noqa: RUF012
    # The bytes of each number that is computed anew for each element, and of a vector register.
    stage_sizes: tuple[int, ...] = ()
    vector_bytes: int = 16

    @property
    def inputs(self) -> dict[str, Memory]:
        return {name: place for name, place in self.memory.items() if name not in self.sinks}

    @property
    def short_axis(self) -> int | None:
        """The last axis's length, if it is compiled in."""
        return self.extents[-1] if isinstance(self.extents[-1], int) else None

    @property
    def moved(self) -> dict[str, Memory]:
        """The tensors that are loaded or stored, rather than reduced into."""
        return {
            n: place for n, place in self.memory.items() if self.sinks.get(n, "store") == "store"
        }

    @property
    def streams(self) -> list[Memory]:
        """The tensors that are read or written once, in order."""
        return [
            place
            for place in self.moved.values()
            if not place.offset
            and any(place.has_stride(-1, step) for step in VECTOR_STRIDES)
            and not (len(self.extents) > 1 and place.has_stride(-2, 0))
        ]

    @property
    def widest(self) -> int:
        """The bytes in the widest number that is loaded or stored at every element."""
        return max((place.itemsize for place in self.moved.values()), default=1)

    @property
    def kept_axes(self) -> tuple[int, ...]:
        """The axes that a reduction along other axes keeps. Empty for any other kernel."""
        for name, op in self.sinks.items():
            if op in ("any", "all", "count"):
                place = self.memory[name]
                return tuple(a for a in range(len(self.extents)) if not place.has_stride(a, 0))
        return ()

    @property
    def keeps_column(self) -> bool:
        """Whether a reduction along other axes keeps the innermost one."""
        return len(self.extents) - 1 in self.kept_axes

    def spans_rows(self, name: str) -> bool:
        """Say whether one short row of a tensor runs straight on into the next."""
        place, step = self.memory[name], self.memory[name].strides[-1]
        return isinstance(step, int) and place.has_stride(-2, step * self.extents[-1])
