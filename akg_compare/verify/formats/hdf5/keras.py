"""How Keras uses HDF5: inside a .keras archive, and with layers that list their weights."""

import itertools
import json
import pathlib
import re
import signal
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from akg_compare.dtypes import DTYPES, itemsize, to_numpy
from akg_compare.verify.formats import zips
from akg_compare.verify.formats.checksums import crc32
from akg_compare.verify.formats.settings import flattened
from akg_compare.verify.formats.source import MAX_JSON_BYTES, Json, SourceFile, as_text
from akg_compare.verify.formats.tensors import Listing, Unread

Attributes = Mapping[str, Any]  # of an HDF5 object
_MEMBER = "model.weights.h5"
# Each member that holds settings, and the name that they go under.
_SETTINGS = {"config.json": "model_config", "metadata.json": "metadata"}
# The keys of a config under which layers are named.
_NAMING = "name", "keras_history", "inbound_nodes", "input_layers", "output_layers"
# Attributes that name the library, or that only say what the datasets are called.
BOOKKEEPING = re.compile(
    r"(?:model_weights)?@backend|.*@(?:layer|weight)_names\d*|(?:.*/)?vars@name"
)


def is_archive(source: SourceFile) -> bool:
    return source.path.name.lower().endswith(".keras") and not source.start.startswith(b"\x89HDF")


def add_members(source: SourceFile, listing: Listing) -> None:
    """Add all that an archive holds beside its weights."""
    with source.parsing("a Keras", *zips.ERRORS), zipfile.ZipFile(source.path) as archive:
        if len(set(archive.namelist())) < len(archive.namelist()):
            raise ValueError("two of its files have one name")
        listing.unread |= zips.outside_members(source, archive)
        for member in archive.infolist():
            name = member.filename
            is_small = member.file_size <= MAX_JSON_BYTES and member.compress_type in zips.METHODS
            if name in _SETTINGS and is_small:
                content = tidied(json.loads(archive.read(member)))
                listing.settings.update(flattened(_SETTINGS[name], content))
            elif name == _MEMBER:
                # zipfile verifies only what it unpacks.
                is_mapped = member.compress_type == zipfile.ZIP_STORED
                start = zips.data_start(source, member)
                if is_mapped and crc32(source, start, member.file_size) != member.CRC:
                    raise ValueError(f"{_MEMBER} fails its CRC-32")
            elif member.file_size or not member.is_dir():
                listing.unread[name] = Unread(
                    "file in the archive", zips.digest_of(archive, member)
                )


def tidied(config: Json) -> Json:
    """Number a config's layers and drop its ids of objects, which differ from run to run."""
    numbers: dict[str, str] = {}

    def tidy(value: Json, key: str) -> Json:
        if isinstance(value, dict):
            return {own: tidy(n, own) for own, n in value.items() if own != "shared_object_id"}
        if isinstance(value, list):
            return [tidy(each, key) for each in value]
        if isinstance(value, str) and key in _NAMING:
            stem = re.sub(r"_\d+$", "", value)
            return numbers.setdefault(value, f"{stem} #{len(numbers)}")
        return value

    return tidy(config, "")


def weights_in(source: SourceFile) -> tuple[pathlib.Path | zips.Window, int | None]:
    """Return a file's HDF5 data, and its offset unless it is compressed."""
    if not is_archive(source):
        return source.path, 0
    with source.parsing("a Keras", *zips.ERRORS), zipfile.ZipFile(source.path) as archive:
        if _MEMBER not in archive.namelist():
            raise source.error(f"holds no {_MEMBER}; save the weights with `model.save_weights`")
        member = archive.getinfo(_MEMBER)
        if member.compress_type == zipfile.ZIP_STORED:
            archive.open(member).close()  # This checks its header.
            start = zips.data_start(source, member)
            return zips.Window(source.read, range(start, start + member.file_size)), start
        # Inflating always ends, so its time is not counted.
        timer = signal.setitimer(signal.ITIMER_PROF, 0)
        unpacked = zips.Unpacked(source, archive, member)
        signal.setitimer(signal.ITIMER_PROF, *timer)
        return zips.Window(unpacked.read, range(member.file_size)), None


def listed(attributes: Attributes, key: str) -> list[str]:
    """Return a list of names from the attributes of Keras 2, which splits a long one."""
    numbered = itertools.takewhile(
        attributes.__contains__, (f"{key}{n}" for n in itertools.count())
    )
    keys = [key] if key in attributes else numbered
    names = [name for each in keys for name in np.ravel(attributes[each]).tolist()]
    return [as_text(n) if isinstance(n, bytes) else str(n) for n in names]


def dtype_of(path: str, attributes: Attributes, layers: Iterable[str], raw: np.dtype) -> np.dtype:
    """Return the dtype of opaque bytes. Keras 3 names it; older files have only bfloat16 so."""
    is_weight = "/vars/" in f"/{path}" or any(path.startswith(f"{layer}/") for layer in layers)
    named = attributes.get("dtype", "bfloat16" if is_weight else None)
    is_known = isinstance(named, str) and named in DTYPES and itemsize(named) == raw.itemsize
    return to_numpy(named) if is_known else raw


def renamed(listing: Listing, layers: dict[str, list[str]]) -> Listing:
    """Name the weights of Keras 2 `layer/weight`, in its order, however the model was saved.

    `layers` has the names that each group lists. Where the short names clash, paths stay.
    """
    short: dict[str | None, str] = {}
    for group, weights in layers.items():
        layer = group.removeprefix("model_weights/")
        for weight in weights:
            # A variable's name repeats its layer's, after those of the models around it.
            _, found, inner = f"/{weight}".partition(f"/{layer}/")
            name = f"{layer}/{inner if found else weight}".removesuffix(":0").lstrip("/")
            if (path := f"{group}/{weight}".lstrip("/")) in listing.tensors:
                short[path] = name
    tensors = {short.get(path, path): listing.tensors[path] for path in short | listing.tensors}
    return replace(listing, tensors=tensors) if len(tensors) == len(listing.tensors) else listing
