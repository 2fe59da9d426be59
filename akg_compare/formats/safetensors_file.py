"""The safetensors format."""

import json

import safetensors

from akg_compare.dtypes import to_numpy
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import (
    Layout,
    MappedTensor,
    Tensors,
    UnreadableTensor,
    natural_order,
    problem_in,
)

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}


def list_safetensors(source: SourceFile) -> Tensors:
    # The library checks every size and offset against the file. It hands out only copies and
    # keeps the offsets to itself, so those come from the header that it has accepted.
    with source.open() as file:
        try:
            with safetensors.safe_open(source.path, "numpy") as checked:
                names = checked.offset_keys()
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        except (safetensors.SafetensorError, ValueError, RecursionError) as error:
            raise source.damaged("a safetensors", error) from None
        data_start = file.tell()
    tensors: Tensors = {}
    for name in sorted(names, key=natural_order):
        entry = header[name]
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        if problem := problem_in(dtype, shape):
            tensors[name] = UnreadableTensor(source, problem)
        else:
            layout = Layout.packed(shape, to_numpy(dtype), "C")
            tensors[name] = MappedTensor(source, layout, data_start + entry["data_offsets"][0])
    return tensors
