"""A file to read tensors from, checked before any parser sees it."""

import importlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from akg_compare import versions
from akg_compare.errors import FormatError

MAX_JSON_BYTES = 100_000_000  # as for a safetensors header
_LFS_POINTER = b"version https://git-lfs"
_PIECE_BYTES = 1 << 20
# What JSON can hold: None, a number, text, or a list or a dict of these.
Json = Any


class SourceFile:
    """A regular file that is not empty. It holds no descriptor, so any number can be in use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
            # Opening a pipe would wait for a writer.
            if not stat.S_ISREG(status.st_mode):
                raise self.error("is not a regular file; save the tensors to a file and name that")
            with path.open("rb") as file:
                self.start = file.read(len(_LFS_POINTER))
        except FileNotFoundError:
            if path.is_symlink():
                cause = f"is a link to {os.readlink(path)}, which does not exist"
                raise self.error(f"{cause}; fetch the file again") from None
            raise self.error("does not exist; check the path") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        if not self.start:
            raise self.error("is empty; save or download it again")
        if self.start == _LFS_POINTER:
            raise self.error("is a Git LFS pointer, not the data; run `git lfs pull` to fetch it")
        self.size = status.st_size
        self._version = _version(status)

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.path} {problem}")

    def damaged(self, kind: str, cause: object) -> FormatError:
        """Return the error for a file that the parser of its format refused."""
        return self.error(describe_damage(kind, cause))

    @contextmanager
    def parsing(self, kind: str, *errors: type[Exception]) -> Iterator[None]:
        """Report these errors of a parser as damage to this file."""
        try:
            yield
        except FormatError:
            raise
        except errors as error:
            raise self.damaged(kind, error) from None

    def require_library(self, name: str) -> None:
        """Import the library of this file's format."""
        try:
            importlib.import_module(name)
        except ModuleNotFoundError:
            fix = 'in akg-compare\'s folder, run `pip install ".[formats]"`'
            raise self.error(f"needs the {name} package to be read; {fix}") from None
        versions.require(name, f"reading {self.path}", FormatError)

    def read_json(self) -> Json:
        """Return the content of an index or another JSON file."""
        if self.size > MAX_JSON_BYTES:
            raise self.error(f"is over the {MAX_JSON_BYTES:,} bytes of an index; check the path")
        with self.parsing("a JSON", ValueError, RecursionError):
            return json.loads(self.path.read_bytes())

    def inside(self, name: str) -> str:
        """Normalize a path that this file names, which must stay in its folder."""
        relative = Path(name)
        if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
            raise self.error(f"names {name!r}, which is not in its folder; correct it")
        return relative.as_posix()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file, which must be the one whose header was read, before and after its use."""
        with self.path.open("rb") as file:
            self.require_unchanged(file.fileno())
            yield file
            self.require_unchanged(file.fileno())

    def read(self, offset: int, size: int) -> bytes:
        """Return a few bytes. For those, this is quicker than a mapping."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            content = os.pread(descriptor, size, offset)
            self.require_unchanged(descriptor)
        finally:
            os.close(descriptor)
        return content

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield a span of any length, a piece at a time."""
        for offset in range(start, stop, _PIECE_BYTES):
            yield self.read(offset, min(stop - offset, _PIECE_BYTES))

    def require_unchanged(self, descriptor: int) -> None:
        """Refuse a rewritten file: offsets into it mean nothing, and mapping them can crash."""
        if _version(os.fstat(descriptor)) != self._version:
            raise self.error("changed while it was being read; try again once it is written")


def config_in(folder: Path, name: str = "config.json") -> dict[str, Json]:
    """Return a folder's config.json, or {} if it has none. A damaged one raises `FormatError`."""
    if not os.path.lexists(path := folder / name):
        return {}
    source = SourceFile(path)
    if not isinstance(content := source.read_json(), dict):
        raise source.error("holds no JSON object; correct it, or move it away")
    return content


def describe_damage(kind: str, cause: object) -> str:
    """Say that data is not a sound file of its kind, with the start of the parser's reason."""
    reason = str(cause).strip().partition("\n")[0][:200].rstrip(".") or type(cause).__name__
    return f"is cut off, damaged or not {kind} file ({reason}); save or download it again"


def as_text(text: str | bytes) -> str:
    """Return text from a file, with bytes that are not UTF-8 escaped."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
