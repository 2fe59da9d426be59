"""Making a tensor of each stand-in that has data, with its sizes checked against its storage."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from akg_compare.api.extension import unwatched
from akg_compare.dtypes import FLOAT8, FNUZ, MEASURED, to_numpy
from akg_compare.verify.formats.blocks import Shape
from akg_compare.verify.formats.derived import DerivedTensor
from akg_compare.verify.formats.opaque import bytes_layout, in_c_order, of_bytes
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    MAX_RANK,
    ByteLayout,
    FileTensor,
    LoadedTensor,
    OpaqueTensor,
    StoredTensor,
    UnreadableError,
    checked_shape,
    or_unreadable,
    unsupported,
)
from akg_compare.verify.formats.torch.archive import StorageView
from akg_compare.verify.formats.torch.dtypes import (
    ITEM_SIZES,
    QUANTISED,
    are_sizes,
    in_numbers,
    is_size,
)
from akg_compare.verify.formats.torch.inert_pickle import Name, Pickled, Placeholder
from akg_compare.verify.formats.torch.pickled_arrays import Arrays, is_array, is_scalar
from akg_compare.verify.formats.torch.stand_ins import SIZES

# A few bytes could otherwise stand for more elements than can be compared in a lifetime.
MAX_EXPANDED = 2**31
_PLAIN = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_TYPED = "torch._utils._rebuild_tensor_v3"
_QUANTISED = "torch._utils._rebuild_qtensor"
_META = "torch._utils._rebuild_meta_tensor_no_storage"
TORCH_TENSORS = frozenset((*_PLAIN, _TYPED, _QUANTISED, _META, SIZES))
_DEQUANTIZE = "save it after dequantize()"
_BYTE = np.dtype(np.uint8)
Place = tuple[
    Pickled, Pickled, Pickled
]  # the offset, shape and strides that the file gives, in elements
# For each: the names of the operands, and the expression.
_RULES: dict[str, tuple[str, Callable[..., np.ndarray]]] = {
    "conj": ("x", lambda x: x.conj()),
    "neg": ("x", lambda x: -x),
    "conj neg": ("x", lambda x: -x.conj()),
    "dequantize": (
        "x scale zero",
        lambda x, scale, zero: ((x.astype("float64") - zero) * scale).astype("float32"),
    ),
}


def is_number(node: object) -> bool:
    if type(node) is Placeholder:
        return is_scalar(node)
    return isinstance(node, int | float | complex)


def is_tensor(node: object) -> bool:
    if type(node) is Placeholder:
        return node.kind in TORCH_TENSORS or is_array(node)
    return type(node) is StorageView or (isinstance(node, tuple | bytes) and is_array(node))


class TensorMaker:
    """Makes each tensor of a file once, however many names it has."""

    def __init__(self, source: SourceFile) -> None:
        self._source, self._arrays = source, Arrays(source)
        self._made: dict[int, FileTensor] = {}
        self._name = ""

    def make(self, node: Pickled, name: str) -> FileTensor:
        """Return what a number or a tensor stands for, or raise `ValueError`."""
        self._name = name
        if id(node) not in self._made:
            self._made[id(node)] = or_unreadable(self._source, self._make, node)
        return self._made[id(node)]

    def _make(self, node: Pickled) -> FileTensor:
        if type(node) is StorageView:
            return self._view(node, node.dtype, (0, (node.size // ITEM_SIZES[node.dtype],), (1,)))
        if isinstance(node, int | float | complex):
            return self._number(node)
        if type(node) is not Placeholder or node.kind not in TORCH_TENSORS:
            return self._arrays.make(node)
        if node.kind == _META:
            raise UnreadableError("is a meta tensor, which has no data; load its weights")
        match node.args[:9]:
            case (shape,) if node.kind == SIZES and are_sizes(shape):
                return LoadedTensor.of(self._source, np.array(shape, np.int64))
            case (StorageView() as storage, offset, shape, strides, *rest):
                place = offset, shape, strides
            case _:
                raise ValueError("it has no storage")
        if node.kind == _QUANTISED:
            return self._quantised(storage, place, rest[0] if rest else None)
        match rest[2:]:
            case [Name(text=dtype), *flags] if node.kind == _TYPED:
                dtype = dtype.removeprefix("torch.")
            case flags if node.kind in _PLAIN:
                dtype = storage.dtype
            case _:
                raise ValueError("it has no dtype")
        return self._flagged(self._view(storage, dtype, place), flags[0] if flags else None)

    def _number(self, number: complex) -> FileTensor:
        if not isinstance(number, int) or -(2**63) <= number < 2**64:
            return LoadedTensor.of(self._source, np.asarray(number))
        # Such as the state of a NumPy Generator. Pickled number of 128 bits gets the same width.
        bits = 256 * (number.bit_length() // 256 + 1)
        content = number.to_bytes(bits // 8, "little", signed=True)
        return of_bytes(self._source, f"int{bits}", (), content)

    def _view(
        self, storage: StorageView, dtype: str, place: Place, most_repeated: int = MAX_EXPANDED
    ) -> StoredTensor | OpaqueTensor:
        offset, shape, strides = place
        if dtype not in ITEM_SIZES:
            raise unsupported(dtype)
        if type(shape) is tuple and len(shape) > MAX_RANK:
            checked_shape(shape)  # Too many axes spoil only this tensor.
        if not (is_size(offset) and are_sizes(shape) and are_sizes(strides)):
            raise ValueError("its shape, strides or offset are impossible")
        record, itemsize = storage.record, ITEM_SIZES[dtype]
        layout = _layout(dtype, shape, strides, record.is_big_endian)
        start = offset * itemsize if layout.extent else 0
        if start + layout.extent > storage.size:
            raise ValueError("it is larger than its data")
        if (count := math.prod(shape)) > max(most_repeated, layout.extent // itemsize):
            cause = f"repeats its data to {count:,} elements, and the limit is {MAX_EXPANDED:,}"
            raise UnreadableError(f"{cause}; save it without expanding it")
        assert record.at
        if record.checksum:
            record.checksum.tensor = self._name
        start += storage.start
        if dtype not in MEASURED:
            flat = bytes_layout(count * itemsize)
            is_flat = layout == ByteLayout.packed(layout.shape, _BYTE, "C")
            data = record.at(flat, start) if is_flat else in_c_order(record.at(layout, start))
            return OpaqueTensor(self._source, *in_numbers(dtype, shape), data)
        if dtype == "bfloat16" and record.is_big_endian:
            own = dataclasses.replace(layout, dtype=to_numpy(dtype))
            # NumPy has no big-endian bfloat16, so it is read as uint16.
            return DerivedTensor(
                self._source,
                own,
                (record.at(layout, start),),
                compute=lambda _, bits: bits.astype(np.uint16).view(own.dtype),
                label=dtype,
            )
        return record.at(layout, start)

    def _flagged(self, tensor: StoredTensor | OpaqueTensor, flags: object) -> FileTensor:
        """torch stores a conjugate or negative view as its base and a flag."""
        match flags:
            case None:
                return tensor
            case Placeholder(pairs=pairs) if len(pairs) <= 2:
                words = [word for word in ("conj", "neg") if (word, True) in pairs]
            case _:
                raise ValueError("its flags are impossible")
        if not words:
            return tensor
        dtype = tensor.stored_dtype
        if isinstance(tensor, OpaqueTensor) or dtype in ("bool", *FLOAT8, *FNUZ):
            fix = "save it after resolve_conj() and resolve_neg()"
            raise UnreadableError(f"is a conjugate or negative view of {dtype}; {fix}")
        layout = dataclasses.replace(tensor.layout, dtype=to_numpy(dtype))
        return DerivedTensor(self._source, layout, (tensor,), _kernel(" ".join(words)))

    def _quantised(self, storage: StorageView, place: Place, scheme: object) -> FileTensor:
        if storage.dtype not in QUANTISED:
            raise UnreadableError(f"is quantised as {storage.dtype}; {_DEQUANTIZE}")
        integers = self._view(storage, QUANTISED[storage.dtype], place)
        assert isinstance(integers, StoredTensor)
        shape = integers.layout.shape
        match scheme:
            case (Name(text="torch.per_tensor_affine"), float(scale), int(zero)):
                with np.errstate(over="ignore"):  # torch applies this scale in float32.
                    numbers = float(np.float32(scale)), float(zero)
                arrays = (np.broadcast_to(number, shape) for number in numbers)
                terms: list[StoredTensor] = [LoadedTensor.of(self._source, n) for n in arrays]
            case (Name(text="torch.per_channel_affine"), scale, zero, axis) if is_size(axis):
                terms = [self._along(each, shape, axis) for each in (scale, zero)]
            case _:
                raise UnreadableError(f"is quantised by an unknown scheme; {_DEQUANTIZE}")
        order = integers.layout.order or "C"
        layout = ByteLayout.packed(shape, to_numpy("float32"), order)
        operands, kernel = (integers, *terms), _kernel("dequantize")
        return DerivedTensor(self._source, layout, operands, kernel, label=storage.dtype)

    def _along(self, node: object, shape: Shape, axis: int) -> StoredTensor:
        """Return a vector of scales or zero points, repeated along the other axes."""
        match node:
            case Placeholder(args=(StorageView() as storage, offset, length, (step,), *_)) if (
                axis < len(shape)
                and length == (shape[axis],)
                and storage.dtype in ("float32", "float64", "int32", "int64")
            ):
                strides = tuple(step if each == axis else 0 for each in range(len(shape)))
                place = offset, shape, strides
                vector = self._view(storage, storage.dtype, place, math.prod(shape))
                assert isinstance(vector, StoredTensor)
                return vector
        raise UnreadableError(f"has scales that do not fit it; {_DEQUANTIZE}")


@functools.lru_cache(maxsize=1024)
def _layout(dtype: str, shape: Shape, strides: Shape, is_big_endian: bool) -> ByteLayout:
    """For a dtype with no arithmetic, the layout is that of bytes, with one more axis."""
    if len(strides) != len(shape):
        raise ValueError("its strides do not fit its shape")
    itemsize, is_empty = ITEM_SIZES[dtype], 0 in shape
    is_opaque = dtype not in MEASURED
    whole = checked_shape((*shape, itemsize)) if is_opaque else checked_shape(shape, itemsize)
    if is_big_endian and itemsize > 1 and is_opaque:
        raise UnreadableError(f"is big-endian {dtype}; save it on a little-endian machine")
    if is_opaque:
        element = _BYTE
    elif is_big_endian and itemsize > 1:
        element = to_numpy("uint16" if dtype == "bfloat16" else dtype).newbyteorder(">")
    else:
        element = to_numpy(dtype)
    # A stride that is never taken may be anything, even too large for NumPy.
    packed = ByteLayout.packed(whole, element, "C").strides
    steps = (
        usual if is_empty or size == 1 else step * itemsize
        for size, step, usual in zip(shape, strides, packed, strict=False)
    )
    return ByteLayout(whole, element, (*steps, *packed[len(shape) :]))


@functools.cache
def _kernel(rule: str) -> Callable[..., np.ndarray]:
    names, function = _RULES[rule]
    call = unwatched(function, names.split())
    return lambda _, *parts: call(None, parts)
