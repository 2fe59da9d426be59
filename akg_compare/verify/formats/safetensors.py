"""The safetensors format."""

import json
from pathlib import Path
from typing import Any

import safetensors

from akg_compare.errors import DTypeError
from akg_compare.verify.formats.opaque import bytes_layout
from akg_compare.verify.formats.settings import of_text
from akg_compare.verify.formats.source import Json, SourceFile
from akg_compare.verify.formats.tensors import (
    FileTensor,
    Listing,
    MappedTensor,
    OpaqueTensor,
    Tensors,
    checked_layout,
    checked_shape,
    natural_order,
    or_unreadable,
)

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
}
# Those with no arithmetic here, under the names that the other formats give them.
_OPAQUE = {
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E8M0": "float8_e8m0fnu",
}
# The format stores tensors by dtype and name, so a recording lists its order in the metadata.
_ORDER_KEY, _ORDER_VERSION = "akg_compare.order", 1
_EXPORT_KEY = "akg_compare.export"


def list_safetensors(source: SourceFile) -> Listing:
    """List the tensors in the order that the file keeps, or else in that of their names."""
    # The library checks every size and offset against the file. It hands out only copies and
    # keeps the offsets to itself, so those come from the header that it has accepted.
    errors = safetensors.SafetensorError, ValueError, RecursionError
    with source.open() as file, source.parsing("a safetensors", *errors):
        with safetensors.safe_open(source.path, "numpy") as checked:
            names = checked.offset_keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    metadata = header.get("__metadata__") or {}
    tensors: Tensors = {
        name: or_unreadable(source, _tensor, source, header[name], data_start)
        for name in _in_order(names, metadata)
    }
    listing = Listing(tensors, _ties(metadata, tensors), is_export=_EXPORT_KEY in metadata)
    for key, text in sorted(metadata.items()):
        if key not in ("format", _ORDER_KEY, _EXPORT_KEY):  # The format is its writer.
            listing.settings |= of_text(f"__metadata__.{key}", text)
    return listing


def _tensor(source: SourceFile, entry: dict[str, Json], data_start: int) -> FileTensor:
    code, shape = entry["dtype"], tuple(entry["shape"])
    start, stop = (data_start + offset for offset in entry["data_offsets"])
    if code in _DTYPES:
        return MappedTensor(source, checked_layout(_DTYPES[code], shape), start)
    data = MappedTensor(source, bytes_layout(stop - start), start)
    return OpaqueTensor(source, _OPAQUE.get(code) or code, checked_shape(shape), data)


def _ties(metadata: dict[str, str], tensors: Tensors) -> dict[str, str]:
    """`save_model` stores one of several tied tensors, and notes its name under each of the others.

    It keeps the name that sorts first. huggingface_hub may keep another, of a module's weight.
    """
    return {
        name: kept
        for name, kept in metadata.items()
        if kept in tensors and name not in tensors and name != "format"
        if name > kept or ("." in name and name.rpartition(".")[2] == kept.rpartition(".")[2])
    }


def _in_order(names: list[str], metadata: dict[str, str]) -> list[str]:
    try:
        kept = json.loads(metadata[_ORDER_KEY])
        # A tool that edits the tensors may carry the old metadata over.
        if kept["version"] == _ORDER_VERSION and sorted(kept["names"]) == sorted(names):
            return list(kept["names"])
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    return sorted(names, key=natural_order)


def save_in_order(tensors: dict[str, Any], path: Path, is_export: bool) -> None:
    """Overwrite a file with torch tensors, contiguous and sharing no memory, and their order."""
    from safetensors.torch import save_file

    for name, tensor in tensors.items():
        if (dtype := str(tensor.dtype).removeprefix("torch.")) not in _DTYPES.values():
            cause = f"{name!r} has the dtype {dtype}, which cannot be saved as safetensors"
            raise DTypeError(f"{cause}; exclude its module")
    order = json.dumps({"version": _ORDER_VERSION, "names": list(tensors)})
    # The library puts a file in its place that only the owner can read.
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {_ORDER_KEY: order} | ({_EXPORT_KEY: "1"} if is_export else {}))
    except safetensors.SafetensorError as error:
        raise OSError(f"the recording could not be written: {error}") from None
    path.chmod(mode)
