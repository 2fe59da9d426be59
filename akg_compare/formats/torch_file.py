"""Files from `torch.save`, read by torch's `weights_only` loader, which runs no code."""

import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from akg_compare.dtypes import to_numpy
from akg_compare.errors import Error
from akg_compare.formats.npz_file import ZIP_ERRORS
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import (
    Layout,
    Listing,
    LoadedTensor,
    MappedTensor,
    Tensors,
    UnreadableTensor,
    problem_in,
)

MAX_NESTING = 64
MAX_ENTRIES = 1_000_000

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
# A zip record's header ends with the lengths of the name and the extra field that precede its data.
_RECORD_HEADER = struct.Struct("<26xHH")


def list_torch(source: SourceFile) -> Listing:
    """Return the tensors and numbers of a torch file, named by their dotted paths."""
    if not source.start.startswith((_ZIP_START, _PICKLE_START)):
        raise source.damaged("a torch", "it is neither a zip archive nor a pickle")
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError:
        raise source.error("needs torch to be read; run `pip install torch`") from None
    if mapped := _list_mapped(source):
        return Listing(mapped)
    return Listing({n: _loaded(source, leaf) for n, leaf in _load_leaves(source, "cpu").items()})


def _list_mapped(source: SourceFile) -> Tensors | None:
    """Return the tensors as places in the file, or None if they are not plain bytes in it.

    `torch.load(mmap=True)` does not serve: its writable mapping is refused for a file larger than
    memory, and it reads past a record that is shorter than its tensor.
    """
    records = _plain_records(source)
    if not records:
        return None
    try:
        leaves = _load_leaves(source, "meta")
    except Error:
        # Quantized tensors do not load without data. A damaged file fails the full load too.
        return None
    tensors: Tensors = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, int | float | complex) or _problem_in(leaf):
            tensors[name] = _loaded(source, leaf)
            continue
        start = getattr(leaf.untyped_storage(), "_checkpoint_offset", None)
        if start not in records or leaf.is_conj() or leaf.is_neg():
            return None
        dtype = to_numpy(_dtype_name(leaf))
        strides = tuple(step * dtype.itemsize for step in leaf.stride())
        layout = Layout(tuple(leaf.shape), dtype, strides)
        skipped = leaf.storage_offset() * dtype.itemsize
        if layout.extent and skipped + layout.extent > records[start]:
            raise source.damaged("a torch", f"{name or 'the tensor'!r} is larger than its data")
        tensors[name] = MappedTensor(source, layout, start + skipped)
    return tensors


def _plain_records(source: SourceFile) -> dict[int, int]:
    """Return the size of the uncompressed little-endian record that starts at each offset."""
    if not source.start.startswith(_ZIP_START):
        return {}
    records = {}
    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.filename.endswith("/byteorder"):
                    with archive.open(member) as mark:
                        if mark.read(6) != b"little":
                            return {}
                file.seek(member.header_offset)
                lengths = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
                start = file.tell() + sum(lengths)
                if member.compress_type == zipfile.ZIP_STORED:
                    records[start] = min(member.file_size, source.size - start)
    except (*ZIP_ERRORS, struct.error) as error:
        raise source.damaged("a torch", error) from None
    return records


def _load_leaves(source: SourceFile, device: str) -> dict[str | None, Any]:
    import torch

    with source.open() as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, map_location=device, weights_only=True, mmap=False)
        except MemoryError:
            raise
        except Exception as error:  # The loader has no error class of its own.
            # torch's messages advise unpickling, so only the cause is passed on.
            if isinstance(error, pickle.UnpicklingError) or "TorchScript" in str(error):
                found = re.search(r"GLOBAL (\S+)|TorchScript", str(error))
                what = (found[1] or found[0]) if found else "damaged data or an object"
                cause = f"holds {what}, which torch's weights_only loader refuses"
                fix = "save only the tensors, as in torch.save(model.state_dict(), path)"
                raise source.error(f"{cause}; {fix}") from None
            raise source.damaged("a torch", str(error).partition(". ")[0] or error) from None
    return _flatten(source, content)


def _flatten(source: SourceFile, content: object) -> dict[str | None, Any]:
    import torch

    leaves: dict[str | None, Any] = {}
    pending: list[tuple[tuple[object, ...], object]] = [((), content)]
    entries = 0
    while pending:
        path, value = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            entries += len(value)
            if len(path) >= MAX_NESTING or entries > MAX_ENTRIES:
                over = f"deeper than {MAX_NESTING} levels or has more than {MAX_ENTRIES:,} entries"
                raise source.error(f"contains itself, nests {over}; save a flat state dict")
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += reversed([((*path, key), item) for key, item in items])
        elif isinstance(value, torch.Tensor | int | float | complex):
            name = ".".join(map(str, path)) if path else None
            if name in leaves:
                raise source.error(f"has two entries with the path {name!r}; rename one")
            leaves[name] = value
    return leaves


def _loaded(source: SourceFile, leaf: Any) -> LoadedTensor | UnreadableTensor:
    import torch

    if not isinstance(leaf, torch.Tensor):
        number = np.asarray(leaf)
        if number.dtype.hasobject:
            return UnreadableTensor(source, "is an integer of more than 64 bits; save it smaller")
        return LoadedTensor.of(source, number)
    if problem := _problem_in(leaf):
        return UnreadableTensor(source, problem)
    if leaf.is_meta:
        return UnreadableTensor(source, "is a meta tensor, which has no data; load its weights")
    tensor = leaf.detach().resolve_conj().resolve_neg()
    if not tensor.is_complex():
        # NumPy takes neither bfloat16 nor float8 from torch, but it takes their bits.
        tensor = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return LoadedTensor.of(source, tensor.numpy().view(to_numpy(_dtype_name(leaf))))


def _problem_in(tensor: Any) -> str | None:
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        return "is sparse or ragged; save it as a dense tensor"
    return problem_in(_dtype_name(tensor), tuple(tensor.shape))


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
