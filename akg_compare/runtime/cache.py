"""The kernel cache on disk: one file an entry, which proves that it is whole."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from akg_compare.runtime import settings
from akg_compare.runtime.storage import write_whole

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32


class Binary(NamedTuple):
    """A shared library or a GPU image, and what its launcher must know of its schedule."""

    image: bytes
    notes: dict[str, Any]


def fetch(identity: Any, build: Callable[[], Binary]) -> Binary:
    """Return the entry for `identity`, which is JSON, building and storing it if need be."""
    key = hashlib.sha256(json.dumps([_source_digest(), identity]).encode()).hexdigest()[:40]
    path = settings.cache_folder() / f"{key}{_SUFFIX}"
    if found := _read(path, key):
        return found
    binary = build()
    body = json.dumps([_compiler_digest(), binary.notes]).encode() + b"\n" + binary.image
    # A full disk or a read-only folder costs a compile next time, and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_whole(path) as draft:
            draft.write_bytes(_checksum(key, body) + body)
    return binary


def entries() -> list[Path]:
    """Return the cache's files, with any draft that a killed writer left."""
    return sorted(settings.cache_folder().glob(f"*{_SUFFIX}"))


def _read(path: Path, key: str) -> Binary | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, body):
        return None
    header, _, image = body.partition(b"\n")
    compiler, notes = json.loads(header)
    return Binary(image, notes) if _compiler_digest() in (None, compiler) else None


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


@functools.cache
def _source_digest() -> str:
    """Hash our own code that shapes a kernel, so that no edit or upgrade meets a stale one."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for pattern in ("*/*.py", "schedules/**/*.py", "runtime/native/*.[ch]"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _compiler_digest() -> str | None:
    """Identify the installed TVM without importing it. With none, any entry will do."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        return None
    return hashlib.sha256(Path(spec.origin).with_name("_version.py").read_bytes()).hexdigest()
