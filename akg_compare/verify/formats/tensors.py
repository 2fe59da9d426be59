"""Tensors whose data stays in a file until a block of it is asked for."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import IO, NamedTuple, TypeVar

import numpy as np

from akg_compare.dtypes import DTYPES, MEASURED, to_numpy
from akg_compare.verify.formats.blocks import Block, Blocks, Order, Shape, shape_of
from akg_compare.verify.formats.scaling import Scalings
from akg_compare.verify.formats.source import Json, SourceFile

MAX_RANK = 64  # NumPy's
# In the recording of an export, the marks of a value whose place among its module's outputs or
# calls is not known, and of a convolution that holds the output of a BatchNorm whose name is lost.
UNPLACED, FOLDED = ":?", ":?folded"
_NUMBER = re.compile("[0-9]+")
_SMALL_BYTES = 64 << 10
_T = TypeVar("_T")
BlockData = Generator[np.ndarray, None, None]


@dataclass(frozen=True)
class ByteLayout:
    """Where the elements of a tensor lie, in bytes from its first."""

    shape: Shape
    dtype: np.dtype
    strides: tuple[int, ...]

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def packed(cls, shape: Shape, dtype: np.dtype, order: Order) -> ByteLayout:
        """Return the layout with no gaps in that order."""
        inner = [shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape))]
        return cls(shape, dtype, tuple(dtype.itemsize * math.prod(axes) for axes in inner))

    @functools.cached_property
    def dtype_name(self) -> str:
        return self.dtype.name

    @functools.cached_property
    def order(self) -> Order | None:
        """The order in which the axes nest, or None if it is neither C's nor Fortran's."""
        strides = [step for step, size in zip(self.strides, self.shape, strict=True) if size > 1]
        if strides == sorted(strides, reverse=True):
            return "C"
        return "F" if strides == sorted(strides) else None

    @functools.cached_property
    def extent(self) -> int:
        """The bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return last + self.dtype.itemsize

    def map(self, file: IO[bytes], offset: int, block: Block | None = None) -> np.ndarray:
        """Map the tensor that starts at `offset`, or a block of it, while the array lives."""
        if block is not None:
            offset += sum(side.start * step for side, step in zip(block, self.strides, strict=True))
            return ByteLayout(shape_of(block), self.dtype, self.strides).map(file, offset)
        if not self.extent:
            return np.empty(self.shape, self.dtype)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        start, length = offset - lead, lead + self.extent
        pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
        return np.ndarray(self.shape, self.dtype, pages, lead, self.strides)


class UnreadableError(Exception):
    """A sound tensor or file cannot be compared. The text follows its name, and ends in the fix."""


@dataclass(frozen=True)
class UnreadableTensor:
    """A tensor that cannot be compared. It is an error only if it is selected."""

    source: SourceFile
    problem: str


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A tensor that can be read block by block."""

    source: SourceFile
    layout: ByteLayout

    @property
    def stored_dtype(self) -> str:
        """What the file calls its type, such as Q4_0. `read` yields the layout's."""
        return self.layout.dtype_name

    @abstractmethod
    def read(self, blocks: Blocks) -> BlockData:
        """Yield the data of each block. An array is valid until the next is asked for.

        Unless the blocks have the layout's own order, they are any boxes, in any order.
        """

    def whole(self) -> np.ndarray:
        """Return all of the data."""
        (array,) = self.read(Blocks(self.layout.shape, self.layout.order, sys.maxsize))
        return array


@dataclass(frozen=True)
class MappedTensor(StoredTensor):
    """A tensor stored as plain bytes. One block is mapped at a time, so memory stays flat."""

    offset: int
    # Raises if the bytes fail the checksum that their file gives them.
    verify: Callable[[], None] | None = field(default=None, compare=False)

    def whole(self) -> np.ndarray:
        if self.verify:
            self.verify()
        layout = self.layout
        if not 0 < layout.extent <= _SMALL_BYTES:
            return super().whole()
        content = self.source.read(self.offset, layout.extent)
        return np.ndarray(layout.shape, layout.dtype, content, 0, layout.strides)

    def read(self, blocks: Blocks) -> BlockData:
        if self.verify:
            self.verify()
        with self.source.open() as file:
            for block in blocks:
                self.source.require_unchanged(file.fileno())
                yield self.layout.map(file, self.offset, block)


@dataclass(frozen=True)
class LoadedTensor(StoredTensor):
    """A tensor that its format's library could only load into memory."""

    array: np.ndarray

    @classmethod
    def of(cls, source: SourceFile, array: np.ndarray) -> LoadedTensor:
        return cls(source, ByteLayout(array.shape, array.dtype, array.strides), array)

    def read(self, blocks: Blocks) -> BlockData:
        for block in blocks:
            yield np.asarray(self.array[block])


@dataclass(frozen=True)
class OpaqueTensor:
    """A tensor whose dtype has no arithmetic here. `data` is its bytes, as uint8 on one axis."""

    source: SourceFile
    stored_dtype: str
    shape: Shape
    data: StoredTensor


FileTensor = StoredTensor | OpaqueTensor | UnreadableTensor
# The key None stands for the one tensor of a file that gives it no name.
Tensors = dict[str | None, FileTensor]


class Unread(NamedTuple):
    """Data that cannot be compared: what it is, and a hash of its bytes if they can be had."""

    kind: str
    digest: bytes | None = None
    # Whether it only says how a model's tensors are used, and so has no values to check.
    is_structure: bool = False


class WeightUse(NamedTuple):
    """A graph takes the tensor `name` as the parameter `role` of a module, if it names one."""

    name: str
    module: str | None
    role: str
    # For the matrix of a product: whether its first axis, as stored, meets the inputs.
    inputs_first: bool | None = None
    # How its source kept that matrix, where the graph shows it: linear, as_used or rewritten.
    source: str | None = None


@dataclass
class Listing:
    """What a file or a folder holds."""

    tensors: Tensors
    # Names that are not stored because they are tied to another, each with that other name.
    aliases: dict[str, str] = field(default_factory=dict)
    # Those of the aliases that the model may well not have: they serve only to meet another side.
    guessed: set[str] = field(default_factory=set)
    # The strings, bytes and Nones that are stored beside the tensors.
    texts: dict[str, str | bytes | None] = field(default_factory=dict)
    # What a config, metadata or attributes say, without paths and library versions.
    settings: dict[str, Json] = field(default_factory=dict)
    unread: dict[str, Unread] = field(default_factory=dict)
    # The entries that hold nothing to compare, each with what it is.
    passed_over: dict[str, str] = field(default_factory=dict)
    # The tensors that only a model of the same kind has, each with what it is.
    optional: dict[str, str] = field(default_factory=dict)
    # For a graph: where its nodes take the tensors.
    uses: list[WeightUse] = field(default_factory=list)
    # What the user must be told, each a clause with no full stop.
    warnings: list[str] = field(default_factory=list)
    # For a graph: the scales that its nodes apply.
    scalings: Scalings = field(default_factory=dict)
    # The other files that it takes in, by their paths from its folder.
    parts: list[str] = field(default_factory=list)
    # Whether it is a recording of an export, which has values for only some of its source's names.
    is_export: bool = False
    # For a converted model: given the other side's names, the listing as its source has it.
    as_source: Callable[[Collection[str]], Listing] | None = None

    def without(self, extras: Iterable[str], kind: str, shared: Collection[str]) -> Listing:
        """Pass over the extras that the other side lacks. `kind` describes those with data."""
        lone = dict.fromkeys(itertools.filterfalse(set(shared).__contains__, extras))
        objects = {name: self.unread[name].kind for name in lone if name in self.unread}
        return replace(
            self,
            tensors={name: each for name, each in self.tensors.items() if name not in lone},
            unread={name: each for name, each in self.unread.items() if name not in lone},
            passed_over=self.passed_over | objects | {n: kind for n in lone if n in self.tensors},
            as_source=None,
        )


def or_unreadable(
    source: SourceFile, make: Callable[..., _T], *args: object
) -> _T | UnreadableTensor:
    """Return `make(*args)`, so that an `UnreadableError` spoils only its own tensor."""
    try:
        return make(*args)
    except UnreadableError as problem:
        return UnreadableTensor(source, str(problem))


@functools.lru_cache(maxsize=1024)
def checked_layout(dtype: str, shape: Shape) -> ByteLayout:
    """Return the layout in C order of a tensor that has arithmetic, or raise `UnreadableError`."""
    if dtype not in MEASURED:
        raise unsupported(dtype)
    return ByteLayout.packed(checked_shape(shape, to_numpy(dtype).itemsize), to_numpy(dtype), "C")


def unsupported(dtype: str) -> UnreadableError:
    fix = f"convert it to one of {', '.join(DTYPES)}"
    return UnreadableError(f"has the unsupported dtype {dtype}; {fix}")


def checked_shape(shape: Shape, element_bytes: int = 1) -> Shape:
    """Return a shape from a file, or raise `UnreadableError` if no tensor can have it."""
    if len(shape) > MAX_RANK:
        raise UnreadableError(f"has {len(shape)} axes, and the limit is {MAX_RANK}; reshape it")
    # An empty tensor takes no bytes, so the file's size puts no bound on its other axes.
    span = math.prod(size or 1 for size in shape) * element_bytes
    if min(shape, default=0) < 0 or span >= 2**63:
        raise UnreadableError(f"has the impossible shape {shape}; save or download it again")
    return shape


def natural_order(name: str) -> str:
    """Sort layer.2 before layer.10: each number comes after its length, and before any letter."""
    return _NUMBER.sub(lambda run: f"\0{len(run[0]):09}{run[0]}", name)


def in_natural_order(tensors: Tensors) -> Tensors:
    return dict(sorted(tensors.items(), key=lambda item: natural_order(item[0] or "")))
