"""NumPy's .npy format."""

import re
import tokenize
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from akg_compare.verify.formats.opaque import comparable
from akg_compare.verify.formats.source import SourceFile, describe_damage
from akg_compare.verify.formats.tensors import (
    ByteLayout,
    Listing,
    MappedTensor,
    UnreadableError,
    checked_layout,
    checked_shape,
    or_unreadable,
)

# What NumPy's parser lets through on a bad header, which it reads as a Python literal.
_HEADER_ERRORS = (ValueError, TypeError, IndexError, SyntaxError, RecursionError, MemoryError)
# ml_dtypes gives float8_e5m2 and its complex types codes that NumPy writes but cannot read.
_FOREIGN_CODE = re.compile(r"not a valid dtype descriptor: '([<>|](?:f1|W\d))'")
_RAW = (
    "holds raw bytes of the stored type {}, which is how NumPy saves bfloat16 and float8; "
    "save it as safetensors, which keeps the dtype"
)


def list_npy(source: SourceFile) -> Listing:
    return Listing({None: or_unreadable(source, lambda: comparable(_mapped(source)))})


def map_npy(path: Path) -> np.ndarray:
    """Return a .npy file as a read-only mapped array, or raise `FormatError`."""
    with (source := SourceFile(path)).open() as file:
        try:
            tensor = _mapped(source)
            dtype = tensor.layout.dtype
            checked_layout(dtype.name if dtype.kind in "biufc" else str(dtype), ())
        except UnreadableError as problem:
            raise source.error(str(problem)) from None
        return tensor.layout.map(file, tensor.offset)


def _mapped(source: SourceFile) -> MappedTensor:
    with source.open() as file:
        return MappedTensor(source, read_header(file, source.size), file.tell())


def read_header(stream: IO[bytes], size: int) -> ByteLayout:
    """Read the header of a .npy stream of `size` bytes, and leave the stream at the data."""
    try:
        version = read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"unknown format version {version}")
        # Version 3 differs from 2 only in the encoding of field names.
        parse = read_array_header_1_0 if version == (1, 0) else read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = parse(stream)
    except (*_HEADER_ERRORS, tokenize.TokenError) as error:
        code = _FOREIGN_CODE.search(str(error))
        problem = _RAW.format(code[1]) if code else describe_damage("a .npy", error)
        raise UnreadableError(problem) from None
    if dtype.hasobject:
        cause = "is an object array, which only unpickling could read"
        raise UnreadableError(f"{cause}; save it with a numeric dtype")
    if dtype.kind == "V" and dtype.names is None:
        raise UnreadableError(_RAW.format(dtype.str))
    shape = checked_shape(tuple(map(int, shape)), dtype.itemsize)
    layout = ByteLayout.packed(shape, dtype, "F" if fortran_order else "C")
    stored = size - stream.tell()
    if stored != layout.extent:
        cause = "is cut off" if stored < layout.extent else "has data after the array"
        takes = f"{dtype.name} of shape {shape} takes {layout.extent:,} bytes"
        cause += f" or has a wrong header: {takes}, but {stored:,} are stored"
        raise UnreadableError(f"{cause}; save or download it again")
    return layout
