"""Tensors of a torch file whose values are not simply the bytes in it."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akg_compare.frontend.fusion import unwatched
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.tensors import BlockData, StoredTensor

# For each: the names of the operands, and the expression.
_RULES: dict[str, tuple[str, Callable[..., Any]]] = {
    "conj": ("x", lambda x: x.conj()),
    "neg": ("x", lambda x: -x),
    "conj neg": ("x", lambda x: -x.conj()),
    "dequantize": (
        "x scale zero",
        lambda x, scale, zero: ((x.astype("float64") - zero) * scale).astype("float32"),
    ),
}


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """A conjugate, negative or quantised tensor. The operands of its rule all have its shape."""

    rule: str
    operands: tuple[StoredTensor, ...]
    spelled: str

    @property
    def stored_dtype(self) -> str:
        return self.spelled

    def read(self, blocks: Blocks) -> BlockData:
        with ExitStack() as stack:
            readers = [stack.enter_context(closing(each.read(blocks))) for each in self.operands]
            for parts in zip(*readers, strict=True):
                yield np.asarray(_kernel(self.rule)(None, parts))


@dataclass(frozen=True)
class SwappedTensor(StoredTensor):
    """Big-endian bfloat16, for which NumPy has no dtype. `bits` is big-endian uint16."""

    bits: StoredTensor

    def read(self, blocks: Blocks) -> BlockData:
        with closing(self.bits.read(blocks)) as parts:
            for part in parts:
                yield part.astype(np.uint16).view(self.layout.dtype)


@functools.cache
def _kernel(rule: str) -> Callable[..., NDArray[Any]]:
    names, function = _RULES[rule]
    return unwatched(function, names.split())
