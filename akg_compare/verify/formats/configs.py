"""The JSON files that configure a model in its folder."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from akg_compare.errors import FormatError
from akg_compare.verify.formats.settings import flattened
from akg_compare.verify.formats.source import MAX_JSON_BYTES, Json, config_in
from akg_compare.verify.formats.tensors import Listing, Unread
from akg_compare.verify.formats.tied import tied_by_config

# Each file, and the name that its settings go under.
_CONFIGS = {"config.json": ""} | {
    f"{kind}_config.json": f"{kind}_config"
    for kind in ("adapter", "generation", "preprocessor", "scheduler")
}
# PEFT writes these from sets, in any order.
_SETS = "target_modules", "exclude_modules"


def read_configs(folder: Path, names: Collection[str | None] = ()) -> Listing:
    """Return the settings in a folder, and the ties that they give to tensors of these names."""
    found = Listing({})
    for file, name in _CONFIGS.items():
        try:
            content = config_in(folder, file)
            found.settings.update(flattened(name, _tidied(content)) if content else ())
        except (FormatError, ValueError, RecursionError) as error:
            cause = str(error).removeprefix(f"{folder / file} ").rsplit("; ", 1)[0]
            found.unread[file] = Unread(cause.removeprefix("is "), _digest(folder / file))
            if not name and tied_by_config({"tie_word_embeddings": True}, names):
                found.warnings.append(f"{file} cannot be read, so it ties no weights")
        else:
            found.aliases |= tied_by_config(content, names) if content and not name else {}
    return found


def _tidied(config: dict[str, Json]) -> dict[str, Json]:
    """Write in one way what a library writes in several."""
    own = {key: _tidied(n) if isinstance(n, dict) else n for key, n in config.items()}
    own |= {key: sorted(own[key], key=str) for key in _SETS if isinstance(own.get(key), list)}
    if own.get("rope_scaling") in ({"rope_type": "default"}, {"type": "default"}):
        own["rope_scaling"] = None
    # transformers 5 joins rope_theta and rope_scaling.
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
        joined = {"rope_theta": rope["rope_theta"], "rope_scaling": scaling if is_scaled else None}
        if all(own.setdefault(key, value) == value for key, value in joined.items()):
            own["rope_parameters"] = {} if is_scaled else scaling
    return {"rope_scaling": None} | own if "rope_theta" in own and "model_type" in own else own


def _digest(path: Path) -> bytes | None:
    try:
        is_small = path.is_file() and path.stat().st_size <= MAX_JSON_BYTES
        return hashlib.sha256(path.read_bytes()).digest() if is_small else None
    except OSError:
        return None
