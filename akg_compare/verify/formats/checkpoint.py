"""Opening whatever a path names: a tensor file, the index of a sharded model, or its folder."""

import functools
import itertools
import pkgutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from akg_compare.errors import FormatError
from akg_compare.verify.formats.configs import read_configs
from akg_compare.verify.formats.file_names import ADAPTER, is_copy, is_main, owner_of, subfolder_of
from akg_compare.verify.formats.folder import Folder, are_copies
from akg_compare.verify.formats.opaque import have_same_bytes
from akg_compare.verify.formats.registry import (
    INDEX,
    SIGNATURE_BYTES,
    SUFFIXES,
    Format,
    format_of,
    mislabelled,
)
from akg_compare.verify.formats.scaling import prefixed
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Listing, Tensors, UnreadableTensor, in_natural_order

# transformers takes such a file, and not the index beside it, which an earlier save may have left.
_BEFORE_INDEX = "model.safetensors", "pytorch_model.bin"


class Files(NamedTuple):
    """What became of each file of weights, by its path in `folder`."""

    folder: Path
    read: set[str]
    skipped: set[str]  # not read, for a reason
    missed: set[str]  # not read, though they may be part of the model


def open_checkpoint(
    path: Path, other: Path | None = None, exclude: Sequence[str] = ()
) -> tuple[Listing, Files]:
    """Return what `path` holds, or raise `FormatError`. No data is read yet, as a rule.

    In a folder, the subfolders that also hold weights in `other` are read too, and a file that is
    not read counts as skipped if its path matches a glob in `exclude`.
    """
    if path.is_dir():
        return _list_folder(path, other, exclude)
    listing = _list_weights(path)
    if is_main(path.name) or ADAPTER.search(path.name):
        _add_configs(listing, path.parent)
    return listing, Files(path.parent, {path.name, *listing.parts}, set(), set())


def with_unlike_missed(one: Files, other: Files, excludes: Callable[[str], bool]) -> list[Files]:
    """Count a file that both sides skip as missed if its bytes differ."""
    shared = (n for n in one.skipped & other.skipped if not (excludes(n) or n.endswith(".json")))
    unlike = {file for file in shared if not are_copies(one.folder / file, other.folder / file)}
    return [n._replace(skipped=n.skipped - unlike, missed=n.missed | unlike) for n in (one, other)]


def _list_folder(path: Path, other: Path | None, exclude: Sequence[str]) -> tuple[Listing, Files]:
    folder = Folder(path, exclude)
    theirs = Folder(other, exclude) if other and other.is_dir() else None
    chosen: dict[str, Listing] = {}
    files = Files(path, set(), set(), set())
    for part in folder.parts(theirs):
        # An index further out may have its shards here.
        for file in folder.main_files([file for file in part if file not in files.read], theirs):
            if stale := _stale_files(path / file):
                files.skipped.update(subfolder_of(file) + name for name in stale)
                file = file.removesuffix(".index.json")
            held = chosen[file] = _list_weights(path / file)
            _add_configs(held, path / owner_of(file))
            files.read.update(subfolder_of(file) + name for name in (Path(file).name, *held.parts))
    if not folder.files:
        fix = f"name a folder with an index or a file ending in one of {', '.join(SUFFIXES)}"
        raise FormatError(f"{path} holds no weights; {fix}")
    if not chosen:
        found = folder.wanted or folder.files
        if all(file.endswith(".distcp") for file in found):
            fix = "copy it too: it is hidden, and is written last"
            raise FormatError(f"{path} holds .distcp files without their .metadata; {fix}")
        raise FormatError(
            f"{path} holds {len(found)} file{'s' * (len(found) > 1)} that could be the weights "
            f"({', '.join(found[:4])}{', ...' * (len(found) > 4)}); "
            "name the one to compare, or the index of the shards"
        )
    for file in set(folder.files) - files.read - files.skipped:
        excused = is_copy(file, chosen) or folder.is_excluded(file)
        (files.skipped if excused or file in folder.aside else files.missed).add(file)
    # A part such as a scheduler or a pooling has settings and no weights.
    bare = sorted(folder.named - {"./", *map(owner_of, chosen)})
    configs = {each: read_configs(path / each) for each in bare}
    return _joined(chosen, configs, len(folder.parts(theirs)) > 1), files


def _stale_files(path: Path) -> list[str]:
    """Return an index and its shards, if it does not lead to the whole model's file beside it."""
    name = path.name.removesuffix(".index.json")
    if name == path.name or name not in _BEFORE_INDEX or not path.with_name(name).is_file():
        return []
    try:
        shards = _list_weights(path).parts
    except FormatError:
        return [path.name]
    return [] if name in shards else [path.name, *shards]


def _add_configs(listing: Listing, folder: Path) -> None:
    configs = read_configs(folder, listing.tensors)
    configs.aliases = {n: kept for n, kept in configs.aliases.items() if n not in listing.aliases}
    configs.guessed = set(configs.aliases)
    _add_notes(listing, configs)


def _joined(listings: dict[str, Listing], configs: dict[str, Listing], has_parts: bool) -> Listing:
    """Join the listings of a folder's files, each with its subfolder before its names."""
    whole = Listing({})
    for file, held in listings.items():
        prefix = owner_of(file)
        for name, tensor in held.tensors.items():
            if has_parts or prefix or len(listings) > 1:
                name = prefix + (Path(file).stem if name is None else name)
            if whole.tensors.setdefault(name, tensor) is not tensor:
                raise tensor.source.error(f"holds a second {name!r}; compare it on its own")
        _add_notes(whole, held, prefix)
        whole.parts += [subfolder_of(file) + name for name in held.parts]
    for prefix, held in configs.items():
        _add_notes(whole, held, prefix)

    def as_source(names: Collection[str]) -> Listing:
        converted = dict(listings)
        for file, held in listings.items():
            if held.as_source:
                prefix = owner_of(file)
                own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
                converted[file] = held.as_source(own)
        return replace(_joined(converted, configs, has_parts), as_source=None)

    whole.as_source = as_source if any(held.as_source for held in listings.values()) else None
    return whole


def _add_notes(whole: Listing, part: Listing, prefix: str = "") -> None:
    whole.aliases |= {prefix + name: prefix + kept for name, kept in part.aliases.items()}
    whole.scalings |= prefixed(part.scalings, prefix)
    whole.guessed |= {prefix + name for name in part.guessed}
    for notes in "texts", "settings", "unread", "passed_over":
        for name, note in getattr(part, notes).items():
            _keep(getattr(whole, notes), prefix + name, note)
    for use in part.uses:
        module = None if use.module is None else prefix + use.module
        whole.uses.append(use._replace(name=prefix + use.name, module=module))
    whole.warnings += [f"in {prefix}, {text}" if prefix else text for text in part.warnings]


def _keep(notes: dict[str, object], name: str, note: object) -> None:
    """Add a note. If two files say different things under one name, the second is `name#2`."""
    for own in _numbered(name):
        if (kept := notes.setdefault(own, note)) is note or kept == note:
            return


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))


def _list_weights(path: Path) -> Listing:
    """List a file, or the shards of an index."""
    source = SourceFile(path)
    listing = _list_shards(source) if path.suffix.lower() == ".json" else _list_file(source)
    if not listing.tensors:
        raise source.error("holds no tensors; check that it is the file with the weights")
    return listing


def _list_file(source: SourceFile) -> Listing:
    if not (row := format_of(source.path.name)):
        fix = f"give it that of its format, one of {', '.join(SUFFIXES)}"
        raise _mislabelled(source, None) or source.error(f"has no known extension; {fix}")
    # The first bytes are only a hint, so they are consulted once the reader has failed.
    try:
        if row.library:
            source.require_library(row.library)
        listing = pkgutil.resolve_name(f"{__package__}.{row.reader}")(source)
    except FormatError as error:
        raise _mislabelled(source, row) or error from None
    is_unread = all(isinstance(each, UnreadableTensor) for each in listing.tensors.values())
    if is_unread and (other_format := _mislabelled(source, row)):
        raise other_format
    return listing


def _mislabelled(source: SourceFile, expected: Format | None) -> FormatError | None:
    start = source.read(0, SIGNATURE_BYTES)
    problem = mislabelled(source.path.name, start, expected)
    return source.error(problem) if problem else None


def _list_shards(index: SourceFile) -> Listing:
    places = _read_index(index)
    shards = {
        # Links are not resolved: in a Hugging Face cache they lead to blobs without names.
        shard: _list_file(SourceFile(index.path.parent / shard))
        for shard in dict.fromkeys(shard for _, shard in places)
    }
    # A tensor that the index leaves out is still part of the model.
    tensors: Tensors = {
        n: each for held in shards.values() for n, each in held.tensors.items() if n
    }
    for name, shard in places:
        if name in shards[shard].tensors:
            tensors[name] = shards[shard].tensors[name]
        # The indexes of Keras and TensorFlow name layers and variables, not datasets.
        elif not shard.endswith(".h5"):
            cause = f"places {name!r} in {shard}, which does not hold it"
            raise index.error(f"{cause}; download the index and the shards of one revision")
    for held in shards.values():
        for own, tensor in held.tensors.items():
            if own and tensor is not tensors[own] and not have_same_bytes(tensor, tensors[own]):
                tensors[next(n for n in _numbered(own) if n not in tensors)] = tensor
    whole = Listing(in_natural_order(tensors))
    for shard, held in shards.items():
        _add_notes(whole, held)
        whole.parts += [shard, *(subfolder_of(shard) + name for name in held.parts)]
    return whole


def _read_index(index: SourceFile) -> list[tuple[str, str]]:
    """Return each name in an index with its shard. Keras gives some names several."""
    try:
        content = index.read_json()
    except FormatError as error:
        raise _mislabelled(index, INDEX) or error from None
    shards_of = content.get("weight_map") if isinstance(content, dict) else None
    if isinstance(shards_of, dict):
        lists = {name: own if isinstance(own, list) else [own] for name, own in shards_of.items()}
        places = [(name, shard) for name, own in lists.items() for shard in own]
        if all(isinstance(shard, str) for _, shard in places):
            inside = functools.cache(index.inside)
            return [(name, inside(shard)) for name, shard in places]
    fix = "name the model's folder or its model.safetensors.index.json"
    raise index.error(f'has no "weight_map" from tensor names to files; {fix}')
