"""What a model's config.json, and the names of its tensors, say of how it is quantised."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from akg_compare.verify.formats.blocks import Shape
from akg_compare.verify.formats.source import Json, SourceFile, config_in

# Each `quant_method` in which a weight is one number an element, times its scale.
_KNOWN = {"fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt"}
_KNOWN |= {"blockwise_int8", "w8a8_int8", "w8a8_fp8"}
# How the name of a tensor ends that only another scheme has.
_MARKS = {
    r"SCB|weight\.(?:absmax|quant_map|quant_state\.\w+)": "bitsandbytes",
    r"\w+_weight_scale_2|weight_global_scale": "NVFP4 that is stacked, or not packed",
    r"weight_codebook": "a codebook",
    r"weight_g_idx": "reordered groups that are not packed",
    r"\w+_proj\.blocks": "MXFP4 under other names",
    r"weight\._data(?:\._data)?": "Quanto",
    r"_weight_qdata": "torchao",
    r"W_q": "HQQ",
    r"weight_scales": "EETQ",
}
_MARK = re.compile(rf"(?:^|(?<=[./]))(?:{'|'.join(f'({each})' for each in _MARKS)})$")


class Variant(NamedTuple):
    """What a config says of some of the weights. The defaults say nothing."""

    bits: int = 0
    kind: str = ""
    # Empty if there is a scale for each row, or one for all.
    block: Shape | None = None
    is_symmetric: bool | None = None
    is_reordered: bool | None = None


class Config(NamedTuple):
    """A `quantization_config`, and the type of its model."""

    method: str = ""
    variants: tuple[Variant, ...] = ()
    model: str = ""

    @property
    def blocks(self) -> set[Shape]:
        return {each.block for each in self.variants if each.block}

    @property
    def is_unknown(self) -> bool:
        return bool(self.method) and self.method not in _KNOWN


def marked_scheme(name: str) -> tuple[str, str] | None:
    """Return the start of the names of a module, and its scheme, if this name gives one away.

    >>> marked_scheme("mlp.up.SCB")
    ('mlp.up.', 'bitsandbytes')
    """
    found = _MARK.search(name)
    return found and (name[: found.start()], [*_MARKS.values()][(found.lastindex or 0) - 1])


def read_config(folder: Path, subfolder: str) -> Config:
    """Read the config.json of a subfolder, or else the model's own."""
    # A tensor's name is a path only if it stays in the folder.
    is_path = subfolder.isprintable() and not {"", ".."} & {*subfolder.split("/")[:-1]}
    paths = (folder / each / "config.json" for each in (subfolder * is_path, ""))
    if not (path := next(filter(os.path.lexists, paths), None)):
        return Config()
    content = config_in(path.parent)
    try:
        holders = content, content.get("text_config") or {}
        keys = "quantization_config", "compression_config"
        found: Json = next((each[key] for each in holders for key in keys if each.get(key)), {})
        return Config(_method(found), _variants(found), str(content.get("model_type")))
    except (AttributeError, TypeError, ValueError) as error:
        cause = f'has a malformed "quantization_config" ({error})'
        raise SourceFile(path).error(f"{cause}; correct it") from None


def _method(config: dict[str, Json]) -> str:
    """Return `quant_method`, with the layout in its name if that is not the usual one."""
    is_bnb = config.get("load_in_8bit") or config.get("load_in_4bit")
    method = str(config.get("quant_method") or ("bitsandbytes" if is_bnb else "")).lower()
    keys = "checkpoint_format", "format", *["version"] * (method == "awq")
    layouts = {str(config[key]).lower() for key in keys if config.get(key)}
    layouts |= {"marlin"} if config.get("is_marlin_format") else set()
    layouts |= {"llm-awq"} if config.get("backend") == "llm-awq" else set()
    if method == "gptq" and layouts == {"gptq_v2"}:
        return "gptq_v2"
    is_other = not layouts <= {"gptq": {"gptq"}, "awq": {"gemm"}}.get(method, layouts)
    if is_other or layouts & {"marlin-24", "mxfp6-pack-quantized"}:
        return f"{method} in the {' or '.join(sorted(layouts))} layout"
    return method


def _variants(config: dict[str, Json]) -> tuple[Variant, ...]:
    groups = (config.get("config_groups") or {}).values()
    # A group may be only a preset's name and its layers.
    weights = [config, *(each.get("weights") or {} for each in groups if isinstance(each, dict))]
    if isinstance(exceptions := config.get("dynamic"), dict):
        # GPTQModel's settings for some of the modules.
        weights += [config | each for each in exceptions.values() if isinstance(each, dict)]
    return tuple(map(_variant, weights))


def _variant(said: dict[str, Json]) -> Variant:
    block = said.get("weight_block_size") or said.get("block_structure")
    if isinstance(block, str):
        block = [int(size) for size in block.split("x")]
    if not block and said.get("group_size") not in (None, -1, 0):
        block = [1, said["group_size"]]
    if block and not all(type(size) is int and size > 0 for size in block):
        raise ValueError(f"{str(block)[:40]} is no block size")
    bits, symmetric = said.get("bits", said.get("num_bits")), said.get("sym", said.get("symmetric"))
    order = said.get("desc_act", said.get("actorder"))
    return Variant(
        bits=bits if isinstance(bits, int) else 0,
        kind=str(said.get("type") or ""),
        block=tuple(block or ()),
        is_symmetric=None if symmetric is None else bool(symmetric),
        is_reordered=order in (True, "group", "dynamic")
        if {"desc_act", "actorder"} & {*said}
        else None,
    )
