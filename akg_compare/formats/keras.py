"""How Keras uses HDF5: inside a .keras archive, and with layers that list their weights."""

import io
import itertools
import shutil
import signal
import struct
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from akg_compare.dtypes import DTYPES, itemsize, to_numpy
from akg_compare.formats.npz_file import ZIP_ERRORS
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import Listing

_MEMBER = "model.weights.h5"
_SETTINGS = ("config.json", "metadata.json")
# A zip member's own header, which ends in the lengths of two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


class Weights(NamedTuple):
    """The HDF5 data in a file."""

    file: Any  # a path or a stream
    start: int | None  # where it lies, unless it is compressed
    beside: dict[str, str]  # the other members of an archive


def weights_in(source: SourceFile) -> Weights:
    if not source.path.name.lower().endswith(".keras") or source.start.startswith(b"\x89HDF"):
        return Weights(source.path, 0, {})
    try:
        archive = zipfile.ZipFile(source.path)
        others = [name for name in archive.namelist() if name not in (_MEMBER, *_SETTINGS)]
        beside = {name: "file in the archive" for name in others if not name.endswith("/")}
        if _MEMBER not in archive.namelist():
            raise source.error(f"holds no {_MEMBER}; save the weights with `model.save_weights`")
        stream = archive.open(member := archive.getinfo(_MEMBER))
    except ZIP_ERRORS as error:
        raise source.damaged("a Keras", error) from None
    if member.compress_type != zipfile.ZIP_STORED:
        return Weights(_unpacked(source, stream), None, beside)
    lengths = _LOCAL_HEADER.unpack(source.read(member.header_offset, _LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    return Weights(_Window(source, start, member.file_size), start, beside)


def _unpacked(source: SourceFile, stream: IO[bytes]) -> IO[bytes]:
    scratch = tempfile.TemporaryFile()  # noqa: SIM115
    # Inflating always ends, so its time is not counted.
    timer = signal.setitimer(signal.ITIMER_PROF, 0)
    try:
        shutil.copyfileobj(stream, scratch)
        scratch.flush()
    except OSError as error:
        cause = f"cannot be unpacked ({error.strerror})"
        raise source.error(f"{cause}; set TMPDIR to a folder with more room") from None
    signal.setitimer(signal.ITIMER_PROF, *timer)
    return scratch


class _Window(io.RawIOBase):
    """A part of a file. Unlike zipfile's stream, it seeks without reading what lies between."""

    def __init__(self, source: SourceFile, start: int, size: int) -> None:
        self._source, self._start, self._size, self._position = source, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._size - self._position), 0)
        content = self._source.read(self._start + self._position, size)
        memoryview(buffer).cast("B")[: len(content)] = content
        self._position += len(content)
        return len(content)


def listed(attributes: Any, key: str) -> list[str]:
    """Return a list of names from the attributes of Keras 2, which splits a long one."""
    numbered = itertools.takewhile(
        attributes.__contains__, (f"{key}{n}" for n in itertools.count())
    )
    keys = [key] if key in attributes else numbered
    names = [name for each in keys for name in np.ravel(attributes[each]).tolist()]
    return [n.decode(errors="backslashreplace") if isinstance(n, bytes) else str(n) for n in names]


def dtype_of(
    path: str, attributes: Any, layers: Iterable[str], raw: np.dtype[Any]
) -> np.dtype[Any]:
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
