"""torch's dtypes, by the names that its files give them."""

from typing import TypeGuard

from akg_compare.dtypes import MEASURED, itemsize
from akg_compare.verify.formats.tensors import MAX_RANK

STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "QInt8Storage": "qint8",
    "QUInt8Storage": "quint8",
    "QInt32Storage": "qint32",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
}
# The integers that a quantised tensor is stored in.
QUANTISED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
ITEM_SIZES = {
    **{name: itemsize(name) for name in MEASURED},
    **{name: itemsize(integers) for name, integers in QUANTISED.items()},
    **dict.fromkeys(("quint4x2", "quint2x4", "bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
    "bits16": 2,
    "complex32": 4,
}


def in_numbers(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """torch counts pairs of float4, where safetensors and ONNX count the numbers."""
    if dtype == "float4_e2m1fn_x2" and shape:
        return "float4_e2m1fn", (*shape[:-1], 2 * shape[-1])
    return dtype, shape


def is_size(value: object) -> TypeGuard[int]:
    """Whether a value from a file can be a length, an offset or a stride."""
    return type(value) is int and 0 <= value < 2**63


def are_sizes(value: object) -> bool:
    """Whether a value from a file can be a shape."""
    return type(value) is tuple and len(value) <= MAX_RANK and all(map(is_size, value))
