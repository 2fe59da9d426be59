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
    UnreadableTensor,
    problem_in,
    problem_in_shape,
)

# What NumPy's parser lets through on a bad header, which it reads as a Python literal.
_HEADER_ERRORS = (ValueError, TypeError, IndexError, SyntaxError, RecursionError, MemoryError)
# ml_dtypes gives float8_e5m2 and its complex types codes that NumPy writes but cannot read.
_FOREIGN_CODE = re.compile(r"not a valid dtype descriptor: '([<>|](?:f1|W\d))'")
_RAW = (
    "holds raw bytes of the stored type {}, which is how NumPy saves bfloat16 and float8; "
    "save it as safetensors, which keeps the dtype"
)


def npy_tensor(source: SourceFile) -> MappedTensor | UnreadableTensor:
    with source.open() as file:
        found = read_header(source, file, source.size)
        return MappedTensor(source, found, file.tell()) if isinstance(found, ByteLayout) else found


def list_npy(source: SourceFile) -> Listing:
    tensor = npy_tensor(source)
    return Listing({None: comparable(tensor) if isinstance(tensor, MappedTensor) else tensor})


def map_npy(path: Path) -> np.ndarray:
    """Return a .npy file as a read-only mapped array, or raise `FormatError`."""
    tensor = npy_tensor(SourceFile(path))
    if isinstance(tensor, UnreadableTensor):
        raise tensor.source.error(tensor.problem)
    dtype = tensor.layout.dtype
    if problem := problem_in(dtype.name if dtype.kind in "biufc" else str(dtype), ()):
        raise tensor.source.error(problem)
    with tensor.source.open() as file:
        return tensor.layout.map(file, tensor.offset)


def read_header(source: SourceFile, stream: IO[bytes], size: int) -> ByteLayout | UnreadableTensor:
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
        if code := _FOREIGN_CODE.search(str(error)):
            return UnreadableTensor(source, _RAW.format(code[1]))
        return UnreadableTensor(source, describe_damage("a .npy", error))
    shape = tuple(map(int, shape))
    if dtype.hasobject:
        problem: str | None = (
            "is an object array, which only unpickling could read; save it with a numeric dtype"
        )
    elif dtype.kind == "V" and dtype.names is None:
        problem = _RAW.format(dtype.str)
    else:
        problem = problem_in_shape(shape, dtype.itemsize)
    if problem:
        return UnreadableTensor(source, problem)
    layout = ByteLayout.packed(shape, dtype, "F" if fortran_order else "C")
    stored = size - stream.tell()
    if stored != layout.extent:
        cause = "is cut off" if stored < layout.extent else "has data after the array"
        takes = f"{dtype.name} of shape {shape} takes {layout.extent:,} bytes"
        cause += f" or has a wrong header: {takes}, but {stored:,} are stored"
        return UnreadableTensor(source, f"{cause}; save or download it again")
    return layout
