"""Opening whatever a path names: a tensor file, the index of a sharded model, or its folder."""

import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from akg_compare.errors import FormatError
from akg_compare.formats.file_names import (
    READERS,
    SUFFIXES,
    choose,
    is_copy,
    subfolder_of,
    suffix_of,
)
from akg_compare.formats.folder import Folder
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import Listing, Tensors, natural_order


class Files(NamedTuple):
    """What became of each file of weights, by its path in `folder`."""

    folder: Path
    read: set[str]
    skipped: set[str]  # not read, for a reason
    missed: set[str]  # not read, though they may be part of the model


def open_checkpoint(
    path: Path, other: Path | None = None, exclude: Sequence[str] = ()
) -> tuple[Listing, Files]:
    """Return what `path` holds, or raise `FormatError`. No data is read yet.

    In a folder, the subfolders that also hold weights in `other` are read too, and a file that is
    not read counts as skipped if its path matches a glob in `exclude`.
    """
    if path.is_dir():
        return _list_folder(path, other, exclude)
    listing = _list_weights(path)
    return listing, Files(path.parent, {path.name, *listing.parts}, set(), set())


def _list_folder(path: Path, other: Path | None, exclude: Sequence[str]) -> tuple[Listing, Files]:
    folder = Folder(path, exclude)
    parts = folder.parts(Folder(other, exclude) if other and other.is_dir() else None)
    tensors: Tensors = {}
    chosen, files = [], Files(path, set(), set(), set())
    for part in parts:
        # An index further out may have its shards here.
        if file := choose([file for file in part if file not in files.read]):
            held = _list_weights(path / file)
            read = Path(file).name, *held.parts
            chosen.append(file)
            files.read.update(subfolder_of(file) + name for name in read)
            for name, tensor in held.tensors.items():
                if len(parts) > 1 or subfolder_of(file):
                    name = subfolder_of(file) + (Path(file).stem if name is None else name)
                if tensors.setdefault(name, tensor) is not tensor:
                    raise tensor.source.error(f"holds a second {name!r}; compare it on its own")
    if not folder.files:
        fix = f"name a folder with an index or a file ending in one of {', '.join(SUFFIXES)}"
        raise FormatError(f"{path} holds no weights; {fix}")
    if not chosen:
        found = folder.wanted or folder.files
        raise FormatError(
            f"{path} holds {len(found)} file{'s' * (len(found) > 1)} that could be the weights "
            f"({', '.join(found[:4])}{', ...' * (len(found) > 4)}); "
            "name the one to compare, or the index of the shards"
        )
    for file in set(folder.files) - files.read:
        excused = is_copy(file, chosen) or any(fnmatchcase(file, glob) for glob in exclude)
        (files.skipped if excused or file in folder.aside else files.missed).add(file)
    return Listing(tensors), files


def _list_weights(path: Path) -> Listing:
    """List a file, or the shards of an index."""
    source = SourceFile(path)
    listing = _list_shards(source) if path.suffix.lower() == ".json" else _list_file(source)
    if not listing.tensors:
        raise source.error("holds no tensors; check that it is the file with the weights")
    return listing


def _list_file(source: SourceFile) -> Listing:
    if not (suffix := suffix_of(source.path.name)):
        cause = "has no known extension"
        raise source.error(f"{cause}; give it that of its format, one of {', '.join(SUFFIXES)}")
    # Each reader is imported on demand: start-up is most of the time that a small diff takes.
    reader = READERS[suffix]
    return pkgutil.resolve_name(f"{__package__}.{reader}_file:list_{reader}")(source)


def _list_shards(index: SourceFile) -> Listing:
    content = index.read_json()
    shard_of = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        fix = "name the model's folder or its model.safetensors.index.json"
        raise index.error(f'has no "weight_map" from tensor names to files; {fix}')
    shards = {
        # Links are not resolved: in a Hugging Face cache they lead to blobs without names.
        shard: _list_file(SourceFile(index.path.parent / index.inside(shard))).tensors
        for shard in dict.fromkeys(shard_of.values())
    }
    # A tensor that the index leaves out is still part of the model.
    tensors: Tensors = {name: held[name] for held in shards.values() for name in held if name}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            cause = f"places {name!r} in {shard}, which does not hold it"
            raise index.error(f"{cause}; download the index and the shards of one revision")
        tensors[name] = shards[shard][name]
    names = sorted(filter(None, tensors), key=natural_order)
    return Listing({name: tensors[name] for name in names}, parts=[*map(index.inside, shards)])
