"""One tensor of an ONNX model: inside the file, in external data, or sparse."""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from akg_compare.dtypes import MEASURED
from akg_compare.verify.formats.blocks import Blocks, shape_of
from akg_compare.verify.formats.leftovers import outside
from akg_compare.verify.formats.opaque import bytes_layout, of_items
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    BlockData,
    ByteLayout,
    FileTensor,
    LoadedTensor,
    MappedTensor,
    OpaqueTensor,
    StoredTensor,
    Unread,
    UnreadableError,
    checked_shape,
    or_unreadable,
)

# The zeros of sparse tensors take no room, so the file's size puts no bound on them.
MAX_SPARSE_BYTES = 16 << 30
Proto: TypeAlias = "onnx.TensorProto | onnx.SparseTensorProto"


@dataclass(frozen=True)
class SparseTensor(StoredTensor):
    """Zeros, but for the `values` at rising `positions` in C order."""

    positions: NDArray[np.int64]
    values: np.ndarray

    def read(self, blocks: Blocks) -> BlockData:
        shape = self.layout.shape
        for block in blocks:
            dense = np.zeros(shape_of(block), self.layout.dtype)
            if dense.size:
                corners = [(side.start, side.stop - 1) for side in block]
                first, last = np.ravel_multi_index(corners, shape)
                near = slice(*np.searchsorted(self.positions, [first, last + 1]))
                index = np.array(np.unravel_index(self.positions[near], shape)).T
                index -= [side.start for side in block]
                inside = ((index >= 0) & (index < dense.shape)).all(axis=1)
                dense[tuple(index[inside].T)] = self.values[near][inside]
            yield dense


class Decoder:
    """`files` holds the external data that has been met, by its path from the model's folder."""

    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._sparse_bytes = 0
        self.files: dict[str, SourceFile] = {}
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def unused(self) -> dict[str, Unread]:
        """Return each external file that holds more than its tensors and zeros between them."""
        found: dict[str, Unread] = {}
        for name, spans in self._spans.items():
            found |= outside(self.files[name], spans, name, "that no tensor takes")
        return found

    def decode(self, proto: Proto) -> FileTensor:
        is_sparse = isinstance(proto, onnx.SparseTensorProto)
        return or_unreadable(self._source, self._sparse if is_sparse else self._dense, proto)

    def _dense(self, proto: onnx.TensorProto) -> StoredTensor | OpaqueTensor:
        source = self._source
        if proto.data_type not in onnx.helper.get_all_tensor_dtypes():
            raise UnreadableError(
                f"has the unknown type {proto.data_type}; upgrade the onnx package"
            )
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(proto.data_type))
        shape = checked_shape(tuple(proto.dims), dtype.itemsize)
        count = math.prod(shape)
        if dtype.hasobject:
            _require(len(proto.string_data) == count, f"has not the strings of shape {shape}")
            return of_items(source, "string", shape, proto.string_data)
        narrow = re.match(r"(?:u?int|float)([246])(?:_|$)", dtype.name)
        size = -(-count * int(narrow[1]) // 8) if narrow else count * dtype.itemsize
        is_opaque = dtype.name not in MEASURED
        layout = bytes_layout(size) if is_opaque else ByteLayout.packed(shape, dtype, "C")
        data: StoredTensor
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(proto, layout)
        else:
            content = proto.raw_data if proto.HasField("raw_data") else self._typed(proto, count)
            _require(len(content) == size, f"takes {size:,} bytes, but {len(content):,} are stored")
            data = LoadedTensor.of(source, np.ndarray(layout.shape, layout.dtype, content))
        return OpaqueTensor(source, dtype.name, shape, data) if is_opaque else data

    def _typed(self, proto: onnx.TensorProto, count: int) -> bytes:
        """Return the numbers in a field such as `float_data` as raw data."""
        stored = len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type)))
        cause = f"has {count:,} elements, but {stored:,} numbers are stored"
        # A number holds at most four elements, and the library allocates by the shape.
        _require(count <= 4 * stored, cause)
        arrays = onnx.numpy_helper
        try:
            return arrays.from_array(arrays.to_array(proto)).raw_data
        except ValueError:
            raise UnreadableError(f"{cause}; export it again") from None

    def _external(self, proto: onnx.TensorProto, layout: ByteLayout) -> MappedTensor:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location")
        if not location or not isinstance(location, str):
            raise UnreadableError("is external but names no file; export it again")
        if (name := self._source.inside(location)) not in self.files:
            self.files[name] = self._open(name)
        file, size = self.files[name], layout.extent
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        for text in offset, length:
            _require(re.fullmatch("[0-9]{1,19}", str(text)), f"has {text!r} as offset or length")
        _require(int(length) == size, f"takes {size:,} bytes, but has a length of {int(length):,}")
        if (end := int(offset) + size) > file.size:
            cause = f"is cut off: {self._source.path.name} places data up to byte {end:,} in it"
            raise file.error(f"{cause}, and it has {file.size:,}; download both again")
        self._spans[name].append((int(offset), end))
        return MappedTensor(file, layout, int(offset))

    def _open(self, name: str) -> SourceFile:
        model = self._source.path
        target = Path(os.path.realpath(model.parent / name))
        if not any(map(target.is_relative_to, _allowed_folders(model))):
            cause = f"names {name!r}, which a link leads out of its folder"
            raise self._source.error(f"{cause}; put the file itself there")
        return SourceFile(model.parent / name)

    def _sparse(self, proto: onnx.SparseTensorProto) -> StoredTensor | OpaqueTensor:
        values, indices = self._dense(proto.values), self._dense(proto.indices)
        shape = checked_shape(tuple(proto.dims), np.dtype(np.complex128).itemsize)
        if not shape or isinstance(indices, OpaqueTensor) or indices.stored_dtype != "int64":
            raise UnreadableError("is sparse without axes or int64 indices; export it again")
        positions = indices.whole()
        if positions.shape[1:] == (len(shape),):
            _require(((positions >= 0) & (positions < shape)).all(), "has indices out of range")
            positions = positions @ ByteLayout.packed(shape, np.dtype(np.uint8), "C").strides
        listed = values.shape if isinstance(values, OpaqueTensor) else values.layout.shape
        _require(len(listed) == 1 and positions.shape == listed, "has not one index for each value")
        is_rising = (positions[:-1] < positions[1:]).all()
        is_inside = ((positions >= 0) & (positions < math.prod(shape))).all()
        _require(is_rising and is_inside, "has indices out of order or range")
        if isinstance(values, OpaqueTensor):
            parts = positions.tobytes(), values.data.whole().tobytes()
            return of_items(self._source, f"sparse {values.stored_dtype}", shape, parts)
        layout = ByteLayout.packed(shape, values.layout.dtype, "C")
        if self._sparse_bytes + layout.extent > MAX_SPARSE_BYTES:
            cause = f"takes the file's sparse tensors past {MAX_SPARSE_BYTES:,} bytes when dense"
            raise UnreadableError(f"{cause}; compare its values and indices in Python")
        self._sparse_bytes += layout.extent
        return SparseTensor(self._source, layout, positions, values.whole())


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise UnreadableError(f"{problem}; export it again")


def _allowed_folders(model: Path) -> list[Path]:
    """Return the folders in which a model's external data may really lie."""
    folders = [model.parent.resolve()]
    # A Hugging Face cache links each file to its repository's blobs, and those to the cache's.
    if model.is_symlink():
        for blobs in (model.parent / model.readlink()).parent.resolve(), model.resolve().parent:
            if blobs.name == "blobs" and (blobs.parent / "snapshots").is_dir():
                folders += [blobs, blobs.parent.parent / "blobs"]
    return folders
