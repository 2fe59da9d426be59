"""Applying the scales that a checkpoint stores beside its weights."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from akg_compare.dtypes import FLOATS
from akg_compare.formats.file_names import subfolder_of
from akg_compare.formats.scale_grids import RefusalError, grid_of, spelled
from akg_compare.formats.scaled_tensor import ScaledTensor
from akg_compare.formats.schemes import Config, marked_scheme, read_config
from akg_compare.formats.tensors import (
    FileTensor,
    Layout,
    Listing,
    LoadedTensor,
    MappedTensor,
    OpaqueTensor,
    StoredTensor,
    UnreadableTensor,
)

_SCALES, _ZERO_POINT = ("_scale", "_scale_inv"), "_zero_point"
# ONNX Runtime adds this to the name of a weight, but not to those of its scales.
_RENAMED = "_quantized"
_ACTIVATION = re.compile(
    r"(?:(?:\w+_)?(?:input|output|activation)|[qkv]|kv|prob)(?:_global)?_(?:scale|zero_point)(?:_ub)?"
)
_LIKE_A_SCALE = re.compile("scale|zero|offset")
_FLOAT8 = ("f8", "float8")
_AS_STORED = "take it as it is stored, without dequantizing"


def has_scales(listing: Listing) -> bool:
    """Whether some weight has a scale beside it."""
    held = {name: tensor for name, tensor in listing.tensors.items() if name}
    return any(_scales_of(name, held) for name in held)


def dequantized(listing: Listing, folder: Path | None) -> Listing:
    """Return the listing with each weight multiplied by its scales. No data is read yet.

    A weight for which that cannot be done becomes an `UnreadableTensor`.
    """
    model = _Model(listing, folder)
    for name in model.held:
        model.apply_scales(name)
    model.set_aside_activations()
    model.refuse_other_schemes()
    tensors = {
        name.removesuffix(_RENAMED) if name and name in model.scaled else name: (
            model.changed.get(name, tensor) if name else tensor
        )
        for name, tensor in listing.tensors.items()
        if name not in model.used or name in model.activations
    }
    aliases = {}
    for name, target in listing.aliases.items():
        if name in model.changed:
            tensors[name] = model.changed[name]
        elif name not in model.used and target in tensors:
            aliases[name] = target
    as_source = listing.as_source
    return dataclasses.replace(
        listing,
        tensors=tensors,
        aliases=aliases,
        passed_over=listing.passed_over | model.passed_over,
        optional=listing.optional | dict.fromkeys(model.activations, "activation scale"),
        warnings=[*listing.warnings, *model.warnings()],
        as_source=as_source and (lambda names: dequantized(as_source(names), folder)),
    )


class _Model:
    """The tensors of a listing, and what becomes of each."""

    def __init__(self, listing: Listing, folder: Path | None) -> None:
        self.held = {name: tensor for name, tensor in listing.tensors.items() if name}
        self.aliases = {n: to for n, to in listing.aliases.items() if to in self.held}
        self.held |= {name: self.held[target] for name, target in self.aliases.items()}
        self.modules: dict[str, list[str]] = defaultdict(list)
        for name in self.held:
            self.modules[_module_of(name)].append(name)
        self._read = functools.cache(lambda sub: read_config(folder, sub) if folder else Config())
        self.changed: dict[str, FileTensor] = {}
        self.scaled: dict[str, ScaledTensor] = {}
        self.used: set[str] = set()
        self.passed_over: dict[str, str] = {}
        self.activations: list[str] = []

    def config(self, name: str) -> Config:
        return self._read(subfolder_of(name))

    def apply_scales(self, name: str) -> None:
        if not (scales := _scales_of(name, self.held)):
            return
        zero_points = [n for n in [name.removesuffix(_RENAMED) + _ZERO_POINT] if n in self.held]
        beside = [*scales, *zero_points]
        self.used.update(beside)
        if all(each in self.aliases for each in (name, *beside)) and (
            [self.aliases[each] for each in scales] == _scales_of(self.aliases[name], self.held)
        ):
            return
        if self.config(name).method == "compressed-tensors" and _is_wide(self.held[name]):
            # That library saves the scales before it applies them, too.
            self.passed_over |= dict.fromkeys(beside, "scale of a weight that is not quantised")
            return
        try:
            if scales[1:]:
                raise RefusalError(f"has both {scales[0]!r} and {scales[1]!r}; remove one")
            self.changed[name] = self.scaled[name] = self._scaled(name, beside)
        except RefusalError as refusal:
            self._refuse(name, str(refusal))

    def _scaled(self, name: str, names: list[str]) -> ScaledTensor:
        config = self.config(name)
        weight, *beside = (self._readable(n, is_scale=n == names[0]) for n in (name, *names))
        shape, scales = weight.layout.shape, beside[0].layout.shape
        if config.is_unknown:
            raise RefusalError(_unknown(config.method))
        if packing := _packing(name, weight, beside, config):
            raise RefusalError(_unknown(packing))
        if beside[0].layout.dtype.name not in (*FLOATS, "uint8"):
            raise RefusalError(_unknown(f"scales of {beside[0].stored_dtype}"))
        if beside[1:] and (beside[1].layout.shape or (1,)) != (scales or (1,)):
            raise RefusalError(_unknown("zero points of another shape than the scales"))
        if name.endswith(_RENAMED):
            if name.removesuffix(_RENAMED) in self.held:
                raise RefusalError(f"has {name.removesuffix(_RENAMED)!r} beside it; remove one")
            if len(shape) == 2 and scales == shape[:1] == shape[1:] != (1,):
                # Exporters name the right operand of a MatMul after it.
                if "MatMul" not in name:
                    cause = "is square, and only its graph has the axis of its scales"
                    raise RefusalError(f"{cause}; {_AS_STORED}")
                scales = (1, *scales)
        return ScaledTensor.of(weight, beside, grid_of(shape, scales, config.blocks))

    def _readable(self, name: str, is_scale: bool) -> StoredTensor:
        tensor = self.held[name]
        if isinstance(tensor, UnreadableTensor):
            raise RefusalError(f"needs {name!r}, which {tensor.problem}")
        if is_scale and isinstance(tensor, OpaqueTensor) and "e8m0" in tensor.stored_dtype.lower():
            return _exponents(tensor)
        if isinstance(tensor, OpaqueTensor) or tensor.layout.dtype.kind in "bc":
            raise RefusalError(_unknown(f"{name!r} as {tensor.stored_dtype}"))
        return tensor

    def set_aside_activations(self) -> None:
        """In a model that is not quantised, a tensor of such a name is a weight like any other."""
        quantised = set(map(subfolder_of, self.changed))
        for name in self.held:
            is_named = name not in self.used and _ACTIVATION.fullmatch(_last_of(name))
            if is_named and (subfolder_of(name) in quantised or self.config(name).method):
                self.used.add(name)
                self.activations.append(name)

    def refuse_other_schemes(self) -> None:
        marks = [found for name in self.held if (found := marked_scheme(name))]
        # Of several marks in a module, that which says more wins.
        for module, scheme in sorted(marks, key=lambda mark: mark[1] == "NVFP4"):
            config = self.config(module)
            for name in self.modules[module] + self.modules[f"{module}weight."]:
                if _last_of(name) != "bias":
                    self._refuse(name, _unknown(config.method if config.is_unknown else scheme))
        for name, tensor in self.held.items():
            if name in self.used or isinstance(self.changed.get(name), UnreadableTensor):
                continue
            if _may_be_quantised(tensor) and self.config(name).is_unknown:
                self._refuse(name, _unknown(self.config(name).method))
            elif stranger := self._stranger_beside(name):
                self._refuse(name, _unknown(f"{stranger!r} beside it"))

    def _stranger_beside(self, name: str) -> str | None:
        """Return a tensor that seems to belong to a quantised weight, and that was not applied."""
        if _last_of(name) != "weight" or (_is_wide(self.held[name]) and name not in self.scaled):
            return None
        for other in self.modules[_module_of(name)] + self.modules[f"{name}."]:
            if other not in self.used and _LIKE_A_SCALE.search(_last_of(other)):
                return other
        return None

    def _refuse(self, name: str, problem: str) -> None:
        self.changed[name] = UnreadableTensor(self.held[name].source, problem)

    def warnings(self) -> Iterator[str]:
        """Tell of each reading of the shapes that may well be wrong."""
        squares, by_column, odd = [], [], []
        for name, tensor in self.scaled.items():
            shape, (cells, steps) = tensor.layout.shape, tensor.grid
            if len(shape) == 2 and len(tensor.beside[0].layout.shape) == 1 and cells != (1, 1):
                squares += [name] * (shape[0] == shape[1] == cells[0])
                by_column += [name] * (cells[0] == 1)
            inner = [step for step, count in zip(steps, cells, strict=True) if count > 1]
            if any(step.bit_count() > 1 for step in inner) and not self.config(name).blocks:
                odd.append(f"{name} is taken to have blocks of {spelled(steps)}")
        if squares and by_column:
            yield f"{squares[0]} is square and scaled by row, though {by_column[0]} is by column"
        if odd:
            yield f"{odd[0]}, since no config.json gives their size; set its weight_block_size"
        lone = [n for n in self.held if n not in self.used and n not in self.changed]
        codes = (n for n in lone if _last_of(n) == "weight" and _may_be_quantised(self.held[n]))
        if bare := next((n for n in codes if self.scaled or self.config(n).method), None):
            yield f"{bare} has no scale, so it is taken as stored; one may be in another shard"
        if scale := next((n for n in lone if _last_of(n).startswith("weight_scale")), None):
            yield f"{scale} has no weight to multiply; it may be in another shard"


def _scales_of(name: str, held: Mapping[str, FileTensor]) -> list[str]:
    stem = name.removesuffix(_RENAMED)
    found = [stem + suffix for suffix in _SCALES if stem + suffix in held]
    # Stacked experts have other names. So have `logit` and `logit_scale`, which are two weights.
    return found if found and (_last_of(name) == "weight" or _may_be_quantised(held[name])) else []


def _exponents(scales: OpaqueTensor) -> StoredTensor:
    """Return E8M0 scales as uint8. Those that cannot be mapped are loaded."""
    data = scales.data
    if isinstance(data, MappedTensor):
        return dataclasses.replace(data, layout=Layout.packed(scales.shape, data.layout.dtype, "C"))
    return LoadedTensor.of(data.source, data.whole().reshape(scales.shape))


def _packing(
    name: str, weight: StoredTensor, beside: list[StoredTensor], config: Config
) -> str | None:
    """Say how a weight holds several numbers in an element, if it seems to."""
    dtype, shape, scales = weight.layout.dtype, weight.layout.shape, beside[0]
    if dtype.kind not in "iu" or name.endswith(_RENAMED):
        return None
    is_exponent = scales.layout.dtype.name == "uint8" or "e8m0" in scales.stored_dtype.lower()
    has_groups_of_16 = bool(shape) and scales.layout.shape == (*shape[:-1], shape[-1] / 16)
    if has_groups_of_16 and (is_exponent or config.method == "fp8"):
        return "MXFP4"
    if dtype.name == "int8" or (dtype.name == "uint8" and beside[1:]):
        return None
    return f"values packed in {weight.stored_dtype}"


def _is_wide(tensor: FileTensor) -> bool:
    """Whether it has floats of 16 bits or more, and not because its reader widens float8."""
    if not isinstance(tensor, StoredTensor) or tensor.stored_dtype.lower().startswith(_FLOAT8):
        return False
    return tensor.layout.dtype.name in FLOATS


def _may_be_quantised(tensor: FileTensor) -> bool:
    """Masks and positions are not."""
    if isinstance(tensor, UnreadableTensor) or _is_wide(tensor):
        return False
    return tensor.stored_dtype.lower() not in ("bool", "int64", "complex64", "complex128")


def _unknown(scheme: str) -> str:
    return f"is quantised in a way that is not known here ({scheme}); {_AS_STORED}"


def _module_of(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/")) + 1]


def _last_of(name: str) -> str:
    return name[len(_module_of(name)) :]
