"""Files that no reader sees half written: renamed into place, or with no name at all."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_MFD_CLOEXEC = 1


def memory_file() -> int:
    """Return the descriptor of a new file that needs no disk."""
    # A Python built against an old glibc, as conda-forge's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"akg-compare", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


@contextlib.contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{os.urandom(8).hex()}.draft{final.suffix}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield draft
        os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)
