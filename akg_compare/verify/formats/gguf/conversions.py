"""What llama.cpp's converter does to the values of each architecture, and how that is undone."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from akg_compare.api.extension import unwatched
from akg_compare.verify.formats.blocks import Block
from akg_compare.verify.formats.derived import DerivedTensor, transposed
from akg_compare.verify.formats.gguf.tensors import QuantisedTensor
from akg_compare.verify.formats.tensors import (
    ByteLayout,
    FileTensor,
    MappedTensor,
    StoredTensor,
    UnreadableError,
    or_unreadable,
)

# It is given the block's counts of heads by their keys, without the architecture's name.
Undo = Callable[[StoredTensor, dict[str, int]], StoredTensor]
_minus_one = unwatched(lambda weight: weight - 1, ["weight"])


def _deinterleaved(tensor: StoredTensor, heads: int) -> StoredTensor:
    """Undo the interleaving of the rows of each head's two halves."""
    if isinstance(tensor, QuantisedTensor) and tensor.layout.shape[1:]:
        # Moving the rows while they are packed is cheaper.
        return replace(tensor, data=_deinterleaved(tensor.data, heads))
    rows = tensor.layout.shape[0] if isinstance(tensor, MappedTensor) and tensor.layout.shape else 0
    if heads <= 0 or not rows or rows % (2 * heads):
        cause = f"has rows that do not fit the {heads} heads in the file's metadata"
        raise UnreadableError(f"{cause}; convert the model again")
    head_rows = rows // heads

    def take_rows(block: Block, mapped: np.ndarray) -> np.ndarray:
        wanted = np.arange(block[0].start, block[0].stop)
        half, within = np.divmod(wanted % head_rows, head_rows // 2)
        return mapped[wanted - wanted % head_rows + 2 * within + half]

    # All rows are mapped, but only those that are taken are read.
    return DerivedTensor(
        tensor.source, tensor.layout, (tensor,), take_rows, lambda box: (slice(0, rows), *box[1:])
    )


def _queries(tensor: StoredTensor, counts: dict[str, int]) -> StoredTensor:
    return _deinterleaved(tensor, counts.get("attention.head_count", 0))


def _keys(tensor: StoredTensor, counts: dict[str, int]) -> StoredTensor:
    heads = counts.get("attention.head_count_kv")
    return _queries(tensor, counts) if heads is None else _deinterleaved(tensor, heads)


def _transposed(tensor: StoredTensor, _: dict[str, int]) -> StoredTensor:
    return transposed(tensor, tuple(reversed(range(len(tensor.layout.shape)))))


def _less_one(tensor: StoredTensor, _: dict[str, int]) -> StoredTensor:
    source, layout = tensor.source, tensor.layout
    return DerivedTensor(source, layout, (tensor,), lambda _, x: _minus_one(None, (x,)))


# Each pattern is for the end of the source's name. So Meta's wq and wk, which the converter leaves
# as they are, meet none.
_ROTARY: dict[str, Undo] = {r"q_proj\.weight": _queries, r"k_proj\.weight": _keys}
_FAMILIES: dict[str, dict[str, Undo]] = {
    "llama arcee granite granitemoe mistral3 smollm3": {
        **_ROTARY,
        r"q_proj\.bias": _queries,
        r"k_proj\.bias": _keys,
    },
    "minicpm olmo": _ROTARY,
    "gemma gemma2 gemma3 nemotron": {r"norm\.weight": _less_one},
    "gpt2": {r"\.c_(attn|proj|fc)\.weight": _transposed},
    "bert command-r olmo2 phi2 phi3 qwen2 qwen2moe qwen3 qwen3moe starcoder2 t5 t5encoder": {},
}
CONVERSIONS = {name: rules for names, rules in _FAMILIES.items() for name in names.split()}


def undone(tensor: FileTensor, name: str, architecture: str, counts: dict[str, int]) -> FileTensor:
    """Return the tensor as it was in the source, where it had this name."""
    for ending, undo in CONVERSIONS.get(architecture, {}).items():
        if isinstance(tensor, StoredTensor) and re.search(f"{ending}$", name):
            return or_unreadable(tensor.source, undo, tensor, counts)
    return tensor


def unstacked(tensor: StoredTensor, index: int) -> StoredTensor:
    """Return one of the experts that the converter has stacked on the first axis."""
    layout = ByteLayout.packed(tensor.layout.shape[1:], tensor.layout.dtype, "C")
    if isinstance(tensor, QuantisedTensor):
        return replace(tensor, layout=layout, data=unstacked(tensor.data, index))
    assert isinstance(tensor, MappedTensor)
    return replace(tensor, layout=layout, offset=tensor.offset + index * layout.extent)
