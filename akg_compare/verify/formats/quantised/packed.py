"""Weights of four bits: the tensors that each scheme stores, and what they must agree on."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from akg_compare.verify.formats.blocks import Shape
from akg_compare.verify.formats.derived import DerivedTensor, transposed
from akg_compare.verify.formats.quantised import nibbles
from akg_compare.verify.formats.quantised.grids import Grid, grid_of, spelled
from akg_compare.verify.formats.quantised.schemes import Config, Variant
from akg_compare.verify.formats.quantised.tensor import ScaledTensor
from akg_compare.verify.formats.scaling import unknown
from akg_compare.verify.formats.tensors import (
    ByteLayout,
    FileTensor,
    StoredTensor,
    UnreadableError,
)


class Scheme(NamedTuple):
    """How a module stores a weight of the shape (outputs, inputs). Names follow its own."""

    title: str
    method: str
    packing: nibbles.Packing
    codes: str = "weight_packed"
    scales: str = "weight_scale"
    scale_dtypes: str = "b?float(16|32|64)"
    # Zero points are packed along the outputs.
    zeros: str = ""
    zero_packing: nibbles.Packing | None = None
    # The group of each input.
    order: str = ""
    # The weight's shape, as its last word may not be full.
    shape: str = ""
    # One number that multiplies the scales, or divides them.
    factor: str = ""
    divides: bool = False
    # The inputs that a scale covers, if the scheme fixes it.
    group: int = 0
    packs_outputs: bool = False
    is_transposed: bool = False
    # Stacked experts: each group has an axis of its own, and the source has the inputs first.
    in_blocks: bool = False
    weight: str = "weight"


_CT = "compressed-tensors"
_GPTQ = Scheme(
    *("GPTQ", "gptq", nibbles.UNSIGNED, "qweight", "scales"),
    zeros="qzeros",
    zero_packing=nibbles.LESS_ONE,
    order="g_idx",
    is_transposed=True,
)
_MXFP4 = Scheme("MXFP4", _CT, nibbles.E2M1, scale_dtypes="uint8", group=32)
_NVFP4 = Scheme("NVFP4", _CT, nibbles.E2M1, scale_dtypes="(f8|float8)_e4m3(fn)?", group=16)
_SCHEMES = {
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ._replace(method="gptq_v2", zero_packing=None),
    "awq": _GPTQ._replace(
        title="AWQ", method="awq", packing=nibbles.INTERLEAVED, zero_packing=None, order="",
        packs_outputs=True,
    ),
    "int4": Scheme(
        "int4", _CT, nibbles.EXCESS_8, zeros="weight_zero_point", order="weight_g_idx",
        shape="weight_shape",
    ),
    "mxfp4": _MXFP4,
    "gpt-oss": _MXFP4._replace(
        method="mxfp4", codes="_blocks", scales="_scales", in_blocks=True, weight=""
    ),
    "nvfp4": _NVFP4._replace(factor="weight_global_scale", divides=True),
    "modelopt": _NVFP4._replace(method="modelopt", codes="weight", factor="weight_scale_2"),
}  # fmt: skip
_MARK = re.compile(
    r"(|.*[./])(qweight|qzeros|weight_packed|weight_scale(?:_2)?)|(.*_proj)_blocks", re.DOTALL
)
_AGAIN = "correct config.json, or export the model again"


class Packed(NamedTuple):
    """A weight of four bits. Its tensors' names start with `stem`."""

    stem: str
    scheme: Scheme

    @property
    def name(self) -> str:
        return self.stem + self.scheme.weight

    @property
    def parts(self) -> list[str]:
        own = self.scheme
        ends = own.codes, own.scales, own.zeros, own.order, own.shape, own.factor
        return [self.stem + end for end in ends if end]


def packed_in(held: Mapping[str, FileTensor], config: Callable[[str], Config]) -> Iterator[Packed]:
    """Yield each weight of four bits, once for each name that gives it away."""

    def dtype(name: str) -> str:
        return getattr(held.get(name), "stored_dtype", "").lower()

    for found in filter(None, map(_MARK.fullmatch, held)):
        stem, mark = found[3] or found[1], found[2]
        has_float8_scales = "e4m3" in dtype(f"{stem}weight_scale")
        if not mark:
            key = "gpt-oss"
        elif mark in ("qweight", "qzeros"):
            key = method if (method := config(stem).method) in ("gptq_v2", "awq") else "gptq"
        elif mark == "weight_packed":
            is_nvfp4 = has_float8_scales or f"{stem}weight_global_scale" in held
            key = "int4" if dtype(found[0]) != "uint8" else "nvfp4" if is_nvfp4 else "mxfp4"
        elif mark == "weight_scale_2" or (has_float8_scales and dtype(f"{stem}weight") == "uint8"):
            key = "modelopt"
        else:
            continue
        yield Packed(stem, _SCHEMES[key])


class Decoder:
    """Checks a weight's tensors against each other and the config, or raises `UnreadableError`."""

    def __init__(self, packed: Packed, held: Mapping[str, StoredTensor], config: Config) -> None:
        self.stem, self.scheme = packed
        self.held, self.config = held, config

    def decoded(self) -> StoredTensor:
        scheme, method = self.scheme, self.config.method
        if not method and scheme.is_transposed:
            cause = "is packed by GPTQ or AWQ, and only a config tells their layouts apart"
            raise UnreadableError(
                f'{cause}; put config.json, with "quantization_config", beside it'
            )
        if method not in ("", scheme.method):
            raise UnreadableError(unknown(f"{method}, with the tensors of {scheme.title}"))
        scales = self._part(scheme.scales, scheme.scale_dtypes)
        codes = self._codes(scales.layout.shape)
        shape, order = codes.layout.shape, self._order()
        grid = self._grid(shape, scales.layout.shape, order is not None)
        if scheme.factor:
            factor = self._part(scheme.factor, "float32")
            self._require(scheme.factor, (1,) * len(factor.layout.shape))
            whole = grid_of(scales.layout.shape, (), ())
            scales = ScaledTensor.of(scales, [factor], whole, scheme.divides)
        beside = [scales, *self._zeros(scales.layout.shape)]
        if order and self._is_reordered(order, shape, grid):
            beside = [_gathered(each, order) for each in beside]
            grid = Grid((*grid.cells[:-1], shape[-1]), (*grid.steps[:-1], 1))
        weight = ScaledTensor.of(codes, beside, grid)
        # GPT-2's Conv1D keeps its inputs first, and GPTQ packs it as it would a Linear.
        is_conv1d = self.config.model == "gpt2" and scheme.is_transposed and ".c_" in self.stem
        return _turned(weight) if scheme.in_blocks or is_conv1d else weight

    def _has(self, end: str) -> bool:
        return bool(end) and self.stem + end in self.held

    def _error(self, end: str, problem: str, fix: str = _AGAIN) -> UnreadableError:
        return UnreadableError(f"is {self.scheme.title}, but {self.stem + end!r} {problem}; {fix}")

    def _part(self, end: str, dtypes: str) -> StoredTensor:
        """Return a tensor with its outputs first."""
        if not self._has(end):
            raise self._error(
                end, "is missing", "name the model's folder if it is in another shard"
            )
        tensor = self.held[self.stem + end]
        if not re.fullmatch(dtypes, tensor.stored_dtype.lower()):
            variant = f"{self.scheme.title} with {self.stem + end!r} as {tensor.stored_dtype}"
            raise UnreadableError(unknown(variant))
        return _turned(tensor) if self.scheme.is_transposed else tensor

    def _require(self, end: str, shape: Shape) -> None:
        stored = self.held[self.stem + end].layout.shape
        if stored != (wanted := shape[::-1] if self.scheme.is_transposed else shape):
            raise self._error(end, f"has the shape {stored}, where the others need {wanted}")

    def _codes(self, scales: Shape) -> StoredTensor:
        scheme, per_word = self.scheme, self.scheme.packing.per_word
        words = self._part(scheme.codes, scheme.packing.word)
        stored = words.layout.shape
        ranks = (4,) if scheme.in_blocks else (2,) if scheme.is_transposed else (2, 3)
        if len(stored) not in ranks or 0 in stored:
            raise UnreadableError(unknown(f"{scheme.title} of the shape {stored}"))
        if scheme.in_blocks:
            self._require(scheme.codes, (*stored[:-1], scheme.group // per_word))
            return nibbles.unpacked(words, scheme.packing, stored[2] * scheme.group, "MXFP4", True)
        words = _turned(words) if scheme.packs_outputs else words
        *rows, count = words.layout.shape
        length, bits = count * per_word, 4
        if scheme.shape:
            said = self._part(scheme.shape, "int(32|64)")
            self._require(scheme.shape, (len(stored),))
            *said_rows, length = said.whole().tolist()
            if said_rows != rows or not count * 4 - 4 < length <= count * 32:
                raise self._error(scheme.shape, f"is {[*said_rows, length]} for {stored} words")
            bits = 4 if -(-length // per_word) == count else count * 32 // length
        elif scheme.zeros:
            zeros = self._part(scheme.zeros, "int32").layout.shape
            if len(zeros) == len(scales) == 2 and scales[0]:
                bits = zeros[0] * 32 // scales[0]
        widths = {each.bits for each in self.config.variants if each.bits} or {4}
        if bits != 4 and (bits in widths or not self.config.method):
            raise UnreadableError(unknown(f"{self.config.method or 'integers'} of {bits} bits"))
        if 4 not in widths or bits != 4:
            given = " or ".join(map(str, sorted(widths)))
            raise self._error(scheme.codes, f"has {bits} bits, where config.json gives {given}")
        codes = nibbles.unpacked(words, scheme.packing, length, scheme.title)
        return _turned(codes) if scheme.packs_outputs else codes

    def _order(self) -> StoredTensor | None:
        if not self._has(self.scheme.order):
            return None
        order = self._part(self.scheme.order, "int(32|64)")
        # compressed-tensors fills it with -1 until it is calibrated.
        return None if self.scheme.method == _CT and (order.whole() == -1).all() else order

    def _grid(self, shape: Shape, scales: Shape, has_order: bool) -> Grid:
        """Lay the scales out, and keep in `variants` those of the config that the tensors fit."""
        scheme = self.scheme
        stated = [each for each in self.config.variants if each.bits == 4]
        self.variants = stated or [Variant(block=(1, scheme.group) if scheme.group else None)]

        def keep(test: Callable[[Variant], bool], end: str, problem: str) -> None:
            self.variants = [*filter(test, self.variants)]
            if not self.variants:
                raise self._error(end, problem)

        def fits(variant: Variant) -> bool:
            if variant.block is None:
                return True
            if not variant.block:
                return not scheme.group and scales in ((), (1,), (*shape[:-1], 1))
            steps = ((1,) * len(shape) + variant.block)[-len(shape) :]
            return scales == tuple(-(-n // step) for n, step in zip(shape, steps, strict=True))

        kind = "float" if scheme.group else "int"
        keep(lambda n: n.kind in ("", kind), scheme.codes, "is of another type in config.json")
        sizes = " or ".join(sorted({spelled(n.block or ()) or "row" for n in self.variants}))
        keep(fits, scheme.scales, f"does not have a scale for each {sizes} of {shape}")
        if not self._has(scheme.zeros):
            problem = "is missing, though config.json says that it is not symmetric"
            keep(
                lambda n: n.is_symmetric is not False, scheme.zeros or "weight_zero_point", problem
            )
        elif scheme.method == _CT:
            problem = "is there, though config.json says that it is symmetric"
            keep(lambda n: not n.is_symmetric, scheme.zeros, problem)
        if scheme.order and not has_order:
            problem = "is missing, though config.json orders the groups by activation"
            keep(lambda n: not n.is_reordered, scheme.order, problem)
        if len(scales) != len(shape) and scales not in ((), (1,)):
            raise self._error(scheme.scales, f"has the shape {scales} for a weight of {shape}")
        return grid_of(shape, scales, {each.block for each in self.variants if each.block})

    def _zeros(self, scales: Shape) -> Iterator[StoredTensor]:
        scheme = self.scheme
        if not self._has(scheme.zeros):
            return
        zeros = self._part(scheme.zeros, "int(8|32)")
        if zeros.stored_dtype == "int8" or len(scales) < 2:
            self._require(scheme.zeros, scales)
            yield self._part(scheme.zeros, "int8")
            return
        self._require(scheme.zeros, (*scales[:-2], -(-scales[-2] // 8), scales[-1]))
        packing = scheme.zero_packing or scheme.packing
        if all(each.is_symmetric for each in self.variants):
            # The commonest cause is a config that names the other convention.
            middle = 0x77777777 if scheme.zero_packing else -0x77777778
            if (zeros.whole() != middle).any():
                raise self._error(scheme.zeros, f"is not that of a symmetric {scheme.method} model")
        yield _turned(nibbles.unpacked(_turned(zeros), packing, scales[-2], scheme.title))

    def _is_reordered(self, order: StoredTensor, shape: Shape, grid: Grid) -> bool:
        end, count = self.scheme.order, grid.cells[-1]
        self._require(end, shape[-1:])
        groups, plain = order.whole(), np.arange(shape[-1]) // grid.steps[-1]
        if np.array_equal(groups, plain):
            return False
        if (outside := groups[(groups < 0) | (groups >= count)]).size:
            raise self._error(end, f"names group {outside[0]}, outside 0 to {count - 1}")
        if not np.array_equal(np.sort(groups), plain):
            raise self._error(end, f"does not put {grid.steps[-1]} inputs in each group")
        if all(each.is_reordered is False for each in self.variants):
            raise self._error(end, "reorders the groups, though config.json says that it does not")
        return True


def _turned(tensor: StoredTensor) -> StoredTensor:
    rank = len(tensor.layout.shape)
    return transposed(tensor, (*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else tensor


def _gathered(cells: StoredTensor, order: StoredTensor) -> StoredTensor:
    """Return the scale, or the zero point, of each input."""
    *rows, count = cells.layout.shape
    return DerivedTensor(
        cells.source,
        ByteLayout.packed((*rows, *order.layout.shape), cells.layout.dtype, "C"),
        (cells,),
        compute=lambda box, part: part.take(order.whole()[box[-1]], -1, mode="clip"),
        region=lambda box: (*box[:-1], slice(0, count)),
    )
