"""Applying scales to tensors that are in memory, such as those of a state_dict."""

from pathlib import Path
from typing import Any

import numpy as np

from akg_compare.api.extension import Place, place_of, take
from akg_compare.errors import Error
from akg_compare.verify.formats.quantised.scaled import dequantized
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    FileTensor,
    Listing,
    LoadedTensor,
    Tensors,
    UnreadableTensor,
)


class _Memory(SourceFile):
    """Stands for a file in errors."""

    def __init__(self, side: str) -> None:
        self.path = Path(side)


def dequantized_leaves(leaves: dict[str | None, Any], side: str) -> Listing:
    """Return what `dequantized` would. There is no config, and other leaves stay as they are."""
    source = _Memory(side)
    tensors: Tensors = {name: _as_stored(leaf, source) for name, leaf in leaves.items()}
    listing = dequantized(Listing(tensors), None)
    for name, tensor in listing.tensors.items():
        if tensor is tensors.get(name):
            listing.tensors[name] = leaves[name]
    return listing


def _as_stored(leaf: Any, source: SourceFile) -> FileTensor:
    if isinstance(leaf, FileTensor):
        return leaf
    try:
        if hasattr(leaf, "dtype") and place_of(leaf) is Place.HOST:
            return LoadedTensor.of(source, np.asarray(take(leaf, "it")))
    except Error as error:
        return UnreadableTensor(source, f"cannot be read: {error}")
    return UnreadableTensor(source, "is not an array on the CPU; make it one")
