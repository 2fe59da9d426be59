"""Identifies this package's code, so that no edit or upgrade meets a stale kernel."""

import functools
import hashlib
import os
from pathlib import Path

from akg_compare.errors import TargetError

_NO_PART_IN_KERNELS = {"__pycache__", "api", "cli", "frontend", "interop", "testing", "verify"}


def on_disk() -> str:
    """Hash the files as they are now."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    # Left to itself, `walk` skips a folder that it cannot open, and a wrong hash would be kept.
    for folder, inner, names in os.walk(package, onerror=_refuse, followlinks=True):
        inner[:] = sorted(set(inner) - _NO_PART_IN_KERNELS)
        for name in sorted(each for each in names if each.endswith((".py", ".c", ".h"))):
            try:
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    digest.update(file.read())
            except OSError as error:
                _refuse(error)
    return digest.hexdigest()


def _refuse(error: OSError) -> None:
    # Such as an editor's lock, a link to nothing. The hash shows if a real file has gone.
    if not isinstance(error, FileNotFoundError):
        fix = "check its permissions, and close some files or raise `ulimit -n`"
        raise TargetError(f"akg-compare cannot read its own files: {error}; {fix}") from None


as_first_seen = functools.cache(on_disk)
