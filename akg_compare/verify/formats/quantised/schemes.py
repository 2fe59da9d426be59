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
    r"qweight|qzeros": "GPTQ or AWQ",
    r"SCB|weight\.(?:absmax|quant_map|quant_state\.\w+)": "bitsandbytes",
    r"(?:\w+_)?weight_scale_2|weight_global_scale": "NVFP4",
    r"weight_packed": "packed integers",
    r"weight_codebook": "a codebook",
    r"weight_g_idx": "reordered groups",
    r"\w+_proj[._]blocks": "MXFP4",
    r"weight\._data(?:\._data)?": "Quanto",
    r"_weight_qdata": "torchao",
    r"W_q": "HQQ",
    r"weight_scales": "EETQ",
}
_MARK = re.compile(rf"(?:^|(?<=[./]))(?:{'|'.join(f'({each})' for each in _MARKS)})$")


class Config(NamedTuple):
    """A `quantization_config`: its method, and each block size that it gives."""

    method: str = ""
    blocks: frozenset[Shape] = frozenset()

    @property
    def is_unknown(self) -> bool:
        return bool(self.method) and self.method not in _KNOWN


def marked_scheme(name: str) -> tuple[str, str] | None:
    """Return the start of the names of a module, and its scheme, if this name gives one away.

    >>> marked_scheme("mlp.up.qweight")
    ('mlp.up.', 'GPTQ or AWQ')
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
        method = "bitsandbytes" if found.get("load_in_8bit") or found.get("load_in_4bit") else ""
        return Config(str(found.get("quant_method") or method).lower(), _blocks(found))
    except (AttributeError, TypeError, ValueError) as error:
        cause = f'has a malformed "quantization_config" ({error})'
        raise SourceFile(path).error(f"{cause}; correct it") from None


def _blocks(config: dict[str, Json]) -> frozenset[Shape]:
    groups = (config.get("config_groups") or {}).values()
    # A group may be only a preset's name and its layers.
    weights = [config, *(each.get("weights") or {} for each in groups if isinstance(each, dict))]
    blocks = set()
    for each in weights:
        block = each.get("weight_block_size") or each.get("block_structure")
        if isinstance(block, str):
            block = [int(size) for size in block.split("x")]
        if not block and each.get("group_size") not in (None, -1, 0):
            block = [1, each["group_size"]]
        if block and not all(type(size) is int and size > 0 for size in block):
            raise ValueError(f"{str(block)[:40]} is no block size")
        blocks |= {tuple(block)} if block else set()
    return frozenset(blocks)
