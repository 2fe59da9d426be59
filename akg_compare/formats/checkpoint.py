"""Opening whatever a path names: a tensor file, the index of a sharded model, or its folder."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from akg_compare.errors import FormatError
from akg_compare.formats.npy_file import list_npy
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import Tensors

MAX_INDEX_BYTES = 100_000_000  # as for a safetensors header

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
SUFFIXES = (".npy", ".npz", ".safetensors", *_TORCH_SUFFIXES)

# A model folder often holds the same weights in several formats. The first row that matches wins.
_WEIGHTS_IN_FOLDER = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("*.safetensors.index.json",),
    ("*.safetensors",),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ("*.index.json",),
    tuple(f"*{suffix}" for suffix in SUFFIXES),
)


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Tensors]:
    """Yield the tensors at `path` by name, or raise `FormatError`. No data is read yet."""
    source = SourceFile(_find_weights(path) if path.is_dir() else path)
    with ExitStack() as resources:
        is_index = source.path.suffix.lower() == ".json"
        tensors = _list_shards(source, resources) if is_index else _list_file(source, resources)
        if not tensors:
            raise source.error("holds no tensors; check that it is the file with the weights")
        yield tensors


def _list_file(source: SourceFile, resources: ExitStack) -> Tensors:
    # Each reader is imported on demand: start-up is most of the time that a small diff takes.
    suffix = source.path.suffix.lower()
    if suffix == ".npy":
        return list_npy(source)
    if suffix == ".npz":
        from akg_compare.formats.npz_file import list_npz

        return list_npz(source, resources)
    if suffix == ".safetensors":
        from akg_compare.formats.safetensors_file import list_safetensors

        return list_safetensors(source)
    if suffix in _TORCH_SUFFIXES:
        from akg_compare.formats.torch_file import list_torch

        return list_torch(source)
    raise source.error(
        f"has no known extension; give it that of its format, one of {', '.join(SUFFIXES)}"
    )


def _find_weights(folder: Path) -> Path:
    # Hidden files are drafts, or the `._name` companions that macOS adds to a copy.
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    for patterns in _WEIGHTS_IN_FOLDER:
        found = [name for name in names if any(fnmatchcase(name.lower(), p) for p in patterns)]
        if len(found) == 1:
            return folder / found[0]
        if found:
            listed = ", ".join(found[:4]) + (", ..." if len(found) > 4 else "")
            raise FormatError(
                f"{folder} holds {len(found)} files that could be the weights ({listed}); "
                "name the one to compare, or the index of the shards"
            )
    raise FormatError(
        f"{folder} holds no weights; name a folder with an index or a file ending in one of "
        f"{', '.join(SUFFIXES)}"
    )


def _list_shards(index: SourceFile, resources: ExitStack) -> Tensors:
    shard_of = _read_weight_map(index)
    shards = {
        shard: _list_file(_find_shard(index, shard), resources)
        for shard in dict.fromkeys(shard_of.values())
    }
    # A tensor that the index leaves out is still part of the model.
    tensors: Tensors = {
        name: tensor for held in shards.values() for name, tensor in held.items() if name
    }
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise index.error(
                f"places {name!r} in {shard}, which does not hold it; "
                "download the index and the shards of one revision"
            )
        tensors[name] = shards[shard][name]
    return tensors


def _read_weight_map(index: SourceFile) -> dict[str, str]:
    if index.size > MAX_INDEX_BYTES:
        raise index.error(f"is over the {MAX_INDEX_BYTES:,} bytes of an index; check the path")
    try:
        content = json.loads(index.path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise index.damaged("a JSON", error) from None
    shard_of = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise index.error(
            'has no "weight_map" from tensor names to files; '
            "name the model's folder or its model.safetensors.index.json"
        )
    return shard_of


def _find_shard(index: SourceFile, shard: str) -> SourceFile:
    relative = Path(shard)
    if relative.is_absolute() or ".." in relative.parts or not shard.isprintable():
        raise index.error(f"names the shard {shard!r}, which is not in its folder; correct it")
    # Links are not resolved: in a Hugging Face cache they lead to blobs without names.
    return SourceFile(index.path.parent / relative)
