"""HDF5 files, and the Keras archives that hold one.

libhdf5 crashes or never returns on some damaged files, so it runs in a process of its own, in
`datasets`. A dataset that is stored as plain bytes is mapped here.
"""

import signal
from dataclasses import dataclass
from typing import Any

import numpy as np

from akg_compare.api.extension import worker
from akg_compare.verify.formats.blocks import Blocks, shape_of
from akg_compare.verify.formats.hdf5 import keras
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import BlockData, Listing, StoredTensor


@dataclass(frozen=True)
class DecodedTensor(StoredTensor):
    """A dataset that only the library can read, such as a chunked or compressed one."""

    path: bytes

    def read(self, blocks: Blocks) -> BlockData:
        with self.source.open():
            for block in blocks:
                content = _call("read_block", self.source, self.path, block)
                yield np.ndarray(shape_of(block), self.layout.dtype, content)


def list_hdf5(source: SourceFile) -> Listing:
    with source.open():
        listing: Listing = _call("list_datasets", source)
        if keras.is_archive(source):
            keras.add_members(source, listing)
        return listing


def _call(function: str, source: SourceFile, *arguments: object) -> Any:
    try:
        name = f"{__package__}.datasets:{function}"
        return worker.call(name, source, *arguments, library="h5py")
    except worker.CrashError as error:
        if error.status == -signal.SIGPROF:
            raise source.damaged("an HDF5", "libhdf5 did not finish a step on it") from None
        cause = signal.strsignal(-error.status) if error.status < 0 else f"status {error.status}"
        raise source.damaged("an HDF5", f"libhdf5 ended on it: {cause}") from None
