"""What the tests of torch files share: reading a file back, and changing its records."""

import re
import zipfile

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.formats.blocks import Blocks, Boxes
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import OpaqueTensor, UnreadableTensor


def listed(path):
    return open_checkpoint(path)[0]


def gather(tensor, order="C", limit=7):
    """Read a tensor in small blocks, which come backwards if `order` is "boxes"."""
    if isinstance(tensor, UnreadableTensor):
        raise tensor.source.error(tensor.problem)
    if isinstance(tensor, OpaqueTensor):
        tensor = tensor.data
    shape = tensor.layout.shape
    blocks = Blocks(shape, order, limit)
    if order == "boxes":
        blocks = Boxes.of(shape, [*Blocks(shape, None, limit)][::-1])
    whole = np.zeros(shape, tensor.layout.dtype.newbyteorder("="))
    for block, data in zip(blocks, tensor.read(blocks), strict=True):
        assert (data.shape, data.dtype) == (whole[block].shape, tensor.layout.dtype)
        whole[block] = data
    return whole


def assert_refused(path, cause):
    with pytest.raises(ac.FormatError) as caught:
        list(map(gather, listed(path).tensors.values()))
    assert str(path) in str(caught.value)
    # The path holds the name of the test, and so often the words that are looked for.
    assert re.search(cause, str(caught.value).replace(str(path), "")), str(caught.value)


def rewrite_zip(path, change=lambda name, content: content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, change(name.partition("/")[2], content))
