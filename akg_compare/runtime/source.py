"""Identifies this package's code, so that no edit or upgrade meets a stale kernel."""

import functools
import hashlib
import os
from pathlib import Path

_NO_PART_IN_KERNELS = {"__pycache__", "cli", "diffing", "formats"}


def on_disk() -> str:
    """Hash the files as they are now."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parents[1], followlinks=True):
        inner[:] = sorted(set(inner) - _NO_PART_IN_KERNELS)
        for name in sorted(each for each in names if each.endswith((".py", ".c", ".h"))):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


as_first_seen = functools.cache(on_disk)
