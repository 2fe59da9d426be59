"""The two sides of a comparison, each a container or a checkpoint, as tensors by name."""

import decimal
import enum
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from akg_compare.errors import DTypeError, OptionError
from akg_compare.verify.formats import settings
from akg_compare.verify.formats.checkpoint import Files, open_checkpoint, with_unlike_missed
from akg_compare.verify.formats.mapping import TensorMapping
from akg_compare.verify.formats.registry import format_of
from akg_compare.verify.formats.tensors import Listing
from akg_compare.verify.models import containers, objects
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.recording import is_export
from akg_compare.verify.models.selection import Named, NameFilter


class Opened(NamedTuple):
    """One side. A container has no files, and its listing holds its leaves."""

    title: str
    listing: Listing
    files: Files | None = None

    def leaves(self) -> Named:
        """Return all that becomes a row."""
        leaves: Named = {**self.listing.tensors}
        for name, text in self.listing.texts.items():
            while name in leaves:
                name += " (text)"
            leaves[name] = text
        return leaves


def open_sides(
    actual: object, expected: object, selection: NameFilter, first: str = "actual"
) -> tuple[Opened, Opened]:
    """List both sides. A converted model takes the names and the layout of the other."""
    given = {first: actual, "expected": expected}
    paths = {side: _path(n, side) for side, n in given.items() if isinstance(n, str | os.PathLike)}
    sides: dict[str, Opened] = {}
    for side, value in given.items():
        if side in paths:
            other = paths.get(first if side == "expected" else "expected")
            opened = Opened(
                str(paths[side]), *open_checkpoint(paths[side], other, selection.exclude)
            )
        elif isinstance(value, TensorMapping):
            opened = Opened(value._title, value._listing, value._files)
        else:
            continue
        sides[side] = _dequantized(opened, selection)
    has_files = bool(sides)
    stored = {selection.renamed(n) for own in sides.values() for n in own.listing.tensors if n}
    for side in [each for each in given if each not in sides]:
        listing = _listed(given[side], side, stored if has_files else None, selection)
        listing.is_export = is_export(given[side])
        sides[side] = _dequantized(Opened(side, listing), selection)
    one, other_side = sides[first], sides["expected"]
    if one.files and other_side.files:
        own, theirs = with_unlike_missed(one.files, other_side.files, selection.excludes)
        one, other_side = one._replace(files=own), other_side._replace(files=theirs)
    if _formats(one) == _formats(other_side):
        return one, other_side
    return _as_source(one, other_side.listing), _as_source(other_side, one.listing)


def _dequantized(side: Opened, selection: NameFilter) -> Opened:
    if not selection.dequantize:
        return side
    from akg_compare.verify.formats.quantised import leaves as scaled_leaves
    from akg_compare.verify.formats.quantised import scaled

    if side.files:
        return side._replace(listing=scaled.dequantized(side.listing, side.files.folder))
    listing = scaled_leaves.dequantized_leaves(side.listing.tensors, side.title)
    # Two containers are selected only once they are paired, too late to refuse a weight.
    selection.select(selection.rename_all(listing.tensors, side.title))
    return side._replace(listing=listing)


def _formats(side: Opened) -> set[str | None]:
    """Return the readers of a side that would convert itself. Two alike need not."""
    names = side.files.read if side.files and side.listing.as_source else ()
    return {row.reader for row in map(format_of, names) if row}


def _as_source(side: Opened, other: Listing) -> Opened:
    if not side.listing.as_source:
        return side
    return side._replace(
        listing=side.listing.as_source(
            [*filter(None, other.tensors), *other.aliases, *other.unread]
        )
    )


def _path(given: Leaf, side: str) -> Path:
    if not (text := os.fsdecode(given)) or "\0" in text:
        raise OptionError(f"{side} is {given!r}, which is no path; name a file or a folder")
    return Path(text)


def _listed(value: object, side: str, stored: set[str] | None, selection: NameFilter) -> Listing:
    if hasattr(value, "state_dict") and callable(value):
        raise DTypeError(f"{side} is a model; pass its state_dict(), or a recording of it")
    if stored is None:
        return Listing(containers.flattened(value, side, lambda _: True))
    # A file has a row for each number of a list, and holds a dtype or a path as text.
    leaves = containers.flattened(value, side, lambda n: not n or selection.renamed(n) in stored)
    listing = Listing({n: _as_stored(m) for n, m in leaves.items() if containers.is_storable(m)})
    for name, leaf in leaves.items():
        notes = {"": leaf} if isinstance(leaf, objects.Metadata) else objects.metadata_of(leaf)
        for key, note in notes.items():
            if note.is_setting:
                listing.settings.update(_as_settings(f"{name or ''}{key}", note.value))
    return listing


def _as_settings(name: str, value: object) -> dict[str, Leaf]:
    """Return an attribute as the reader of HDF5 lists it."""
    value = _as_listed(value)
    return settings.of_text(name, value) if isinstance(value, str) else {name: value}


def _as_listed(value: object) -> Leaf:
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1 and value.dtype.kind in "biuf":
            return settings.of_numbers(np.asarray(value))
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, list | tuple):
        items = [*map(_as_listed, value)]
        return items[0] if len(items) == 1 else items
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _as_stored(leaf: object) -> Leaf:
    is_kept = leaf is None or isinstance(leaf, bytes) or not containers.is_plain(leaf)
    return leaf if is_kept else _spelled(leaf)


def _spelled(leaf: object) -> str:
    """Spell a value as the reader of pickles does."""
    from akg_compare.verify.formats.torch.pickled_objects import spelled_set

    if isinstance(leaf, type):
        return f"{leaf.__module__}.{leaf.__qualname__}"
    if isinstance(leaf, enum.Enum):
        return f"{_spelled(type(leaf))}({leaf.value!r})"
    if isinstance(leaf, decimal.Decimal):
        return f"decimal.{leaf!r}"
    if isinstance(leaf, slice):
        return f"builtins.{leaf}"
    return spelled_set(leaf) if isinstance(leaf, set | frozenset) else str(leaf)
