"""The kernel cache on disk: one file for each entry, with a checksum."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from akg_compare.errors import OptionError
from akg_compare.forks import no_fork
from akg_compare.runtime import settings, source, toolkit
from akg_compare.runtime.storage import write_whole

# Machine code, and whatever its user must know of it, as JSON.
Binary = tuple[bytes, Any]

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
# A process trims the folder at its first write, and each time it has written 1/16 of the bound.
_SHARES = 16
_room: dict[tuple[Path, int], int] = {}


def built(function: str, *arguments: object, is_cuda: bool = False) -> Binary:
    """Return what a function of the compiler gives for these arguments, from disk if possible."""
    identity = [function, repr(arguments)]
    if found := _find(_key(identity), is_cuda):
        return found
    worker = compiler()
    # Threads that want the same kernel then find what the first of them built.
    with worker.turn():
        return fetch(identity, lambda: worker.call(function, *arguments), is_cuda)


def compiler() -> ModuleType:
    """Return the `worker` module, which a process that finds all its kernels never imports."""
    with no_fork:
        from akg_compare.runtime import worker
    return worker


def fetch(identity: object, build: Callable[[], Binary], is_cuda: bool = False) -> Binary:
    """Return the entry for `identity`, which is JSON, building and storing it if need be."""
    key, bound = _key(identity), settings.cache_bytes()
    if found := _find(key, is_cuda):
        return found
    key += _nvrtc_tag() if is_cuda else ""
    image, about = build()
    body = json.dumps([_compiler_digest(), about]).encode() + b"\n" + image
    # A full disk, a read-only folder or no home costs a compile next time, and nothing else.
    with contextlib.suppress(OSError, OptionError):
        folder = settings.cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_whole(folder / f"{key}{_SUFFIX}") as draft:
            draft.write_bytes(_checksum(key, body) + body)
        _room[folder, bound] = _room.get((folder, bound), 0) - _CHECKSUM_BYTES - len(body)
        if _room[folder, bound] < 0:
            _room[folder, bound] = bound // _SHARES
            trim(bound - bound // _SHARES)
    return image, about


def entries() -> dict[Path, os.stat_result]:
    """Return the cache's files, with any draft that a killed writer left."""
    found = {}
    for path in settings.cache_folder().glob(f"*{_SUFFIX}"):
        # Another process may be renaming or deleting it.
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def trim(room: int) -> None:
    """Delete all but the most recently used entries that fit in this many bytes."""
    for path, status in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime_ns):
        room -= max(status.st_size, 1)
        if room < 0:
            path.unlink(missing_ok=True)


def _key(identity: object) -> str:
    return hashlib.sha256(json.dumps([source.as_first_seen(), identity]).encode()).hexdigest()[:40]


def _nvrtc_tag() -> str:
    return f"-nvrtc{found.version}" if (found := toolkit.nvrtc()) else ""


def _find(key: str, is_cuda: bool) -> Binary | None:
    if not is_cuda:
        return _read(key)
    tag = _nvrtc_tag()
    if (found := _read(key + tag)) or (tag and _compiler_digest()):
        return found
    # Nothing can be compiled here, so any NVRTC's will do. The oldest suits the most drivers.
    with contextlib.suppress(OSError, OptionError):
        others = sorted(settings.cache_folder().glob(f"{key}*{_SUFFIX}"))
        found = next(filter(None, (_read(path.stem) for path in others)), None)
    return found


def _read(key: str) -> Binary | None:
    content = b""
    with contextlib.suppress(OSError, OptionError):
        path = settings.cache_folder() / f"{key}{_SUFFIX}"
        content = path.read_bytes()
        os.utime(path)
    body = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, body):
        return None
    header, _, image = body.partition(b"\n")
    built_by, about = json.loads(header)
    return (image, about) if _compiler_digest() in (None, built_by) else None


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


@functools.cache
def _compiler_digest() -> str | None:
    """Identify the installed TVM without importing it. With none, any entry will do."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        return None
    return hashlib.sha256(Path(spec.origin).with_name("_version.py").read_bytes()).hexdigest()
