"""Applying the scales that a checkpoint stores beside its weights."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from akg_compare.dtypes import FLOATS
from akg_compare.verify.formats.derived import transposed
from akg_compare.verify.formats.file_names import subfolder_of
from akg_compare.verify.formats.quantised.grids import Grid, grid_along, grid_of, spelled
from akg_compare.verify.formats.quantised.keras import holds_int4, keras_scalings
from akg_compare.verify.formats.quantised.packed import Decoder, Packed, packed_in
from akg_compare.verify.formats.quantised.schemes import Config, marked_scheme, read_config
from akg_compare.verify.formats.quantised.tensor import ScaledTensor
from akg_compare.verify.formats.scaling import ACTIVATION, UNAPPLIED, Scaling, unknown
from akg_compare.verify.formats.tensors import (
    ByteLayout,
    FileTensor,
    Listing,
    LoadedTensor,
    MappedTensor,
    OpaqueTensor,
    StoredTensor,
    UnreadableError,
    UnreadableTensor,
)

# The second is ModelOpt's, for stacked experts.
_SCALES, _ZERO_POINT = ("_scale", "_weight_scale", "_scale_inv"), "_zero_point"
# In the module of a float8 weight, transformers takes these for weight_scale_inv.
_MODULE_SCALES = "scale", "qscale_weight"
# ONNX Runtime adds this to the name of a weight, and to those of its scales if it is a bias.
_RENAMED = "_quantized"
_ACTIVATION = re.compile(
    r"(?:(?:\w+_proj_|prob_)?(?:input|output|activation)|[qkv]|kv|prob)"
    r"(?:_global)?_(?:scale|zero_point)|input_scale_ub|qscale_act"
)
_LIKE_A_SCALE = re.compile("scale|zero|offset")
_FLOAT8 = ("f8", "float8")


def scales_in(listing: Listing) -> set[str]:
    """Return the names of the scales that belong to weights."""
    model = _Model(listing, None)
    packed = {each.stem + each.scheme.scales for each in model.packed.values()} & {*model.held}
    return packed | {name for each in model.scalings.values() for name in each.scales}


def dequantized(listing: Listing, folder: Path | None) -> Listing:
    """Return the listing with each weight multiplied by its scales. No data is read yet.

    A weight for which that cannot be done becomes an `UnreadableTensor`.
    """
    model = _Model(listing, folder)
    for name, scaling in model.scalings.items():
        model.apply_scales(name, scaling)
    for name, packed in model.packed.items():
        model.unpack(name, packed)
    model.set_aside_activations()
    model.refuse_other_schemes()
    tensors = {
        model.renamed(name) if name else name: model.changed.get(name, tensor) if name else tensor
        for name, tensor in listing.tensors.items()
        if name not in model.used or name in model.optional
    }
    aliases = {}
    for name, target in listing.aliases.items():
        if name in model.changed:
            tensors[model.renamed(name) if name in model.packed else name] = model.changed[name]
        elif name not in model.used and model.renamed(target) in tensors:
            aliases[name] = model.renamed(target)
    as_source = listing.as_source
    needed = [n for name, each in model.scalings.items() for n in (name, *each.beside)]
    return dataclasses.replace(
        listing,
        tensors=tensors,
        aliases=aliases,
        scalings={},
        optional=listing.optional | model.optional,
        warnings=[*listing.warnings, *model.warnings()],
        # Scales may be among the small constants that a graph would leave out.
        as_source=as_source and (lambda own: dequantized(as_source([*own, *needed]), folder)),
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
        self._names: set[str] = set()
        said = {name: each for name, each in listing.scalings.items() if name in self.held}
        self.optional = {name: each for name, each in said.items() if isinstance(each, str)}
        self.scalings = keras_scalings(self.held, listing.settings)
        self.scalings |= {name: each for name, each in said.items() if isinstance(each, Scaling)}
        taken = {*self.optional, *(n for each in self.scalings.values() for n in each.beside)}
        # By the first of its tensors, whose place it takes.
        self.packed = {
            next(filter(self.held.__contains__, each.parts)): each
            for each in packed_in(self.held, self.config)
        }
        taken |= {name for each in self.packed.values() for name in each.parts}
        for name in self.held:
            named = None if name in self.scalings else _by_name(name, self.held)
            if named and taken.isdisjoint(named.scales):
                self.scalings[name] = named

    def config(self, name: str) -> Config:
        return self._read(subfolder_of(name))

    def renamed(self, name: str) -> str:
        if name in self.packed:
            return self.packed[name].name
        return self.scalings[name].name if name in self.scaled else name

    def unpack(self, name: str, packed: Packed) -> None:
        parts = [each for each in packed.parts if each in self.held]
        # A config may tie a head that was then quantised on its own.
        self.used |= {*parts, packed.name} - {name}
        others = [n for n in self.modules[packed.stem] if n not in self.used and n != name]
        others = [n for n in others if not _ACTIVATION.fullmatch(_last_of(n))]
        try:
            if packed.name in self.held and packed.name not in (*parts, *self.aliases):
                raise UnreadableError(f"is also stored packed, as {name!r}; remove one")
            if other := next((n for n in others if _LIKE_A_SCALE.search(_last_of(n))), None):
                raise UnreadableError(unknown(f"{packed.scheme.title} with {other!r} beside it"))
            held = {each: self._readable(each, is_scale=True) for each in parts}
            self.changed[name] = Decoder(packed, held, self.config(name)).decoded()
        except UnreadableError as refusal:
            self._refuse(name, str(refusal))

    def apply_scales(self, name: str, scaling: Scaling) -> None:
        beside = scaling.beside
        self.used.update(beside)
        if all(each in self.aliases for each in (name, *beside)):
            target = self.scalings.get(self.aliases[name])
            if target and [self.aliases[each] for each in beside] == target.beside:
                return
        if self.config(name).method == "compressed-tensors" and _is_wide(self.held[name]):
            # That library saves the scales before it applies them, too.
            self.optional |= dict.fromkeys(beside, UNAPPLIED)
            return
        try:
            tensor = self._scaled(name, scaling)
        except UnreadableError as refusal:
            self._refuse(name, str(refusal))
            return
        self.changed[name] = self.scaled[name] = tensor
        self._names.add(self.renamed(name))
        if self.scalings[name].is_transposed and (rank := len(tensor.layout.shape)) > 1:
            self.changed[name] = transposed(tensor, (*range(rank - 2), rank - 1, rank - 2))

    def _scaled(self, name: str, scaling: Scaling) -> ScaledTensor:
        config = self.config(name)
        if config.is_unknown or scaling.problem:
            raise UnreadableError(unknown(config.method) if config.is_unknown else scaling.problem)
        weight = self._readable(name, is_scale=False)
        scales, *factors = (self._readable(each, is_scale=True) for each in scaling.scales)
        zero_points = [self._readable(n, is_scale=False) for n in [scaling.zero_point] if n]
        shape, sizes = weight.layout.shape, scales.layout.shape
        if scaling.axes is None:
            _refuse_packing(name, weight, scales, bool(zero_points), config)
        if scales.layout.dtype.name not in (*FLOATS, "uint8"):
            raise UnreadableError(unknown(f"scales of {scales.stored_dtype}"))
        if any((each.layout.shape or (1,)) != (sizes or (1,)) for each in zero_points):
            raise UnreadableError(unknown("zero points of another shape than the scales"))
        is_taken = scaling.name in self.held and scaling.name not in self.used
        if scaling.name != name and (is_taken or scaling.name in self._names):
            # Each keeps a row: a graph may use a weight both as it was and quantised.
            self.scalings[name] = scaling._replace(name=name, is_transposed=False)
        for factor in factors:
            scales = ScaledTensor.of(
                scales, [factor], grid_along(sizes, factor.layout.shape, (), 0)
            )
        if scaling.axes is None:
            grid = self._grid_by_shape(name, scaling, weight, sizes)
        else:
            grid = grid_along(shape, sizes, scaling.axes, scaling.block)
            if [*scaling.axes] != sorted(scaling.axes):
                long = [axis for axis, size in enumerate(sizes) if size != 1]
                order = [axis for _, axis in sorted(zip(scaling.axes, long, strict=True))]
                scales = transposed(
                    scales, (*order, *(n for n in range(len(sizes)) if n not in long))
                )
        if scaling.divides and holds_int4(weight, grid):
            raise UnreadableError(unknown("Keras's int4"))
        return ScaledTensor.of(weight, [scales, *zero_points], grid, scaling.divides)

    def _grid_by_shape(
        self, name: str, scaling: Scaling, weight: StoredTensor, sizes: tuple[int, ...]
    ) -> Grid:
        config, shape = self.config(name), weight.layout.shape
        if _is_wide(weight) and not config.method and not scaling.scales[0].endswith("_inv"):
            cause = f"is {weight.stored_dtype}, so {scaling.scales[0]!r} may be applied already"
            raise UnreadableError(
                f"{cause}; put the model's config.json beside it, or remove the scale"
            )
        if name.endswith(_RENAMED) and len(sizes) == 1 and sizes != (1,):
            if shape.count(sizes[0]) > 1:
                cause = "has axes of one size, and only its graph says which its scales follow"
                raise UnreadableError(f"{cause}; compare the .onnx file")
            sizes = tuple(size if size == sizes[0] else 1 for size in shape)
        elif _channels(shape, sizes) == {-2, -1}:
            seen = self._channel_axes[len(shape)]
            # Every known method has a scale for each row of a matrix. Experts lie either way.
            if len(seen := seen or ({-2} if config.method and len(shape) == 2 else seen)) != 1:
                cause = "is square, and nothing says whether its scales are for rows or for columns"
                fix = f"save them with the shape {(*sizes, 1)} or {(*sizes[:-1], 1, sizes[-1])}"
                raise UnreadableError(f"{cause}; {fix}")
            sizes = (*sizes, 1) if seen == {-2} else (*sizes[:-1], 1, sizes[-1])
        return grid_of(shape, sizes, config.blocks)

    @functools.cached_property
    def _channel_axes(self) -> dict[int, set[int]]:
        """By rank, the axes that the scales follow in the weights that are not square."""
        found: dict[int, set[int]] = defaultdict(set)
        for name, scaling in self.scalings.items():
            pair = [self.held[each] for each in (name, *scaling.scales)]
            shapes = [each.layout.shape for each in pair if isinstance(each, StoredTensor)]
            if scaling.axes is None and len(shapes) == 2 and len(axes := _channels(*shapes)) == 1:
                found[len(shapes[0])] |= axes
        return found

    def _readable(self, name: str, is_scale: bool) -> StoredTensor:
        tensor = self.held[name]
        if isinstance(tensor, UnreadableTensor):
            raise UnreadableError(f"needs {name!r}, which {tensor.problem}")
        if is_scale and isinstance(tensor, OpaqueTensor) and "e8m0" in tensor.stored_dtype.lower():
            return _exponents(tensor)
        if isinstance(tensor, OpaqueTensor) or tensor.layout.dtype.kind in "bc":
            raise UnreadableError(unknown(f"{name!r} as {tensor.stored_dtype}"))
        return tensor

    def set_aside_activations(self) -> None:
        """In a model that is not quantised, a tensor of such a name is a weight like any other."""
        quantised = set(map(subfolder_of, self.changed))
        for name in self.held:
            is_named = name not in self.used and _ACTIVATION.fullmatch(_last_of(name))
            if is_named and (subfolder_of(name) in quantised or self.config(name).method):
                self.used.add(name)
                self.optional[name] = ACTIVATION

    def refuse_other_schemes(self) -> None:
        quantised = set(map(subfolder_of, (*self.scaled, *self.packed)))
        unpacked = {name for each in self.packed.values() for name in each.parts}
        marks = [found for n in self.held if n not in unpacked and (found := marked_scheme(n))]
        # Attention's own weights may be called W_q too.
        marks = [(m, s) for m, s in marks if s != "HQQ" or not _is_wide(self.held[f"{m}W_q"])]
        for module, scheme in marks:
            config = self.config(module)
            for name in self.modules[module] + self.modules[f"{module}weight."]:
                if _last_of(name) != "bias":
                    self._refuse(name, unknown(config.method if config.is_unknown else scheme))
        for name, tensor in self.held.items():
            is_done = name in self.used or name in self.optional or name in self.packed
            if is_done or isinstance(self.changed.get(name), UnreadableTensor):
                continue
            if _may_be_quantised(tensor) and self.config(name).is_unknown:
                self._refuse(name, unknown(self.config(name).method))
            elif unapplied := self._unapplied_scale(name):
                self._refuse(name, unknown(f"{unapplied!r} beside it"))
            elif self._lacks_scales(name, quantised):
                fix = "name the model's folder if they are in another shard"
                self._refuse(name, f"has no scales, though its model is quantised; {fix}")

    def _lacks_scales(self, name: str, quantised: set[str]) -> bool:
        if name in self.scalings or name in self.aliases or not _is_codes(name, self.held[name]):
            return False
        is_marked = name.endswith(_RENAMED) or subfolder_of(name) in quantised
        return is_marked or bool(self.config(name).method)

    def _unapplied_scale(self, name: str) -> str | None:
        """Return a tensor that seems to belong to a quantised weight, and that was not applied."""
        if name in self.scaled:
            if self.scalings[name].axes is not None and not self.scalings[name].divides:
                return None  # Its graph says all.
        elif not _is_codes(name, self.held[name]):
            return None
        is_alone = _last_of(name) in ("weight", "kernel") or name not in self.scaled
        for other in self.modules[_module_of(name)] + self.modules[f"{name}."]:
            is_free = other != name and other not in self.used and other not in self.optional
            is_own = is_alone or other.startswith(name)
            if is_free and is_own and _LIKE_A_SCALE.search(_last_of(other)):
                return other
        return None

    def _refuse(self, name: str, problem: str) -> None:
        self.changed[name] = UnreadableTensor(self.held[name].source, problem)

    def warnings(self) -> Iterator[str]:
        """Tell of each reading of the shapes that may well be wrong."""
        odd = []
        for name, tensor in self.scaled.items():
            cells, steps = tensor.grid
            inner = [step for step, count in zip(steps, cells, strict=True) if count > 1]
            is_given = self.config(name).blocks or self.scalings[name].block
            if any(step.bit_count() > 1 for step in inner) and not is_given:
                odd.append(f"{name} is taken to have blocks of {spelled(steps)}")
        if odd:
            yield f"{odd[0]}, since no config.json gives their size; set its weight_block_size"
        lone = [n for n in self.held if n not in self.used and n not in self.changed]
        if scale := next((n for n in lone if _last_of(n).startswith("weight_scale")), None):
            yield f"{scale} has no weight to multiply; it may be in another shard"


def _by_name(name: str, held: Mapping[str, FileTensor]) -> Scaling | None:
    """Return what the names beside a tensor say of it."""
    stem, tensor = name.removesuffix(_RENAMED), held[name]
    names = [each + suffix for each in dict.fromkeys((stem, name)) for suffix in _SCALES]
    if _last_of(name) == "weight" and _is_float8(tensor):
        names += [_module_of(name) + each for each in _MODULE_SCALES]
    scales = tuple(each for each in names if each in held)
    # Stacked experts have other names. So have `logit` and `logit_scale`, which are two weights.
    if not scales or not (_last_of(name) == "weight" or _may_be_quantised(tensor)):
        return None
    zero_point = next((n + _ZERO_POINT for n in (stem, name) if n + _ZERO_POINT in held), "")
    problem = f"has both {scales[0]!r} and {scales[1]!r}; remove one" if scales[1:] else ""
    return Scaling(stem, scales, zero_point, problem=problem)


def _channels(shape: tuple[int, ...], scales: tuple[int, ...]) -> set[int]:
    """Return those of the last two axes that scales with one axis fewer would fit."""
    if not scales or scales[:-1] != shape[:-2] or len(shape) < 2 or scales[-1] == 1:
        return set()
    return {axis for axis in (-2, -1) if shape[axis] == scales[-1]}


def _exponents(scales: OpaqueTensor) -> StoredTensor:
    """Return E8M0 scales as uint8. Those that cannot be mapped are loaded."""
    data = scales.data
    if isinstance(data, MappedTensor):
        return dataclasses.replace(
            data, layout=ByteLayout.packed(scales.shape, data.layout.dtype, "C")
        )
    return LoadedTensor.of(data.source, data.whole().reshape(scales.shape))


def _refuse_packing(
    name: str, weight: StoredTensor, scales: StoredTensor, has_zero_points: bool, config: Config
) -> None:
    """Refuse a weight that seems to hold several numbers in an element."""
    dtype, shape = weight.layout.dtype, weight.layout.shape
    if dtype.kind not in "iu" or name.endswith(_RENAMED):
        return
    is_exponent = scales.layout.dtype.name == "uint8" or "e8m0" in scales.stored_dtype.lower()
    has_groups_of_16 = bool(shape) and scales.layout.shape == (*shape[:-1], shape[-1] / 16)
    if has_groups_of_16 and (is_exponent or config.method == "fp8"):
        raise UnreadableError(unknown("MXFP4 under other names"))
    if dtype.name != "int8" and not (dtype.name == "uint8" and has_zero_points):
        raise UnreadableError(unknown(f"values packed in {weight.stored_dtype}"))


def _is_float8(tensor: FileTensor) -> bool:
    if isinstance(tensor, UnreadableTensor):
        return False
    return tensor.stored_dtype.lower().startswith(_FLOAT8)


def _is_codes(name: str, tensor: FileTensor) -> bool:
    """Whether it is a quantised weight, to judge by its name, or by its type and rank."""
    if _last_of(name) == "weight" or name.endswith(_RENAMED):
        return _may_be_quantised(tensor)
    if not isinstance(tensor, StoredTensor) or len(tensor.layout.shape) < 2:
        return False
    return _is_float8(tensor) or tensor.stored_dtype == "int8"


def _is_wide(tensor: FileTensor) -> bool:
    """Whether it has floats of 16 bits or more, and not because its reader widens float8."""
    if not isinstance(tensor, StoredTensor) or _is_float8(tensor):
        return False
    return tensor.layout.dtype.name in FLOATS


def _may_be_quantised(tensor: FileTensor) -> bool:
    """Masks and positions are not."""
    if isinstance(tensor, UnreadableTensor) or _is_wide(tensor):
        return False
    return tensor.stored_dtype.lower() not in ("bool", "int64", "complex64", "complex128")


def _module_of(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/")) + 1]


def _last_of(name: str) -> str:
    return name[len(_module_of(name)) :]
