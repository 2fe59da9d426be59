"""`akg-compare cache`: describe or empty the kernel cache."""

from __future__ import annotations

import argparse
import contextlib

from akg_compare.diffing.text import printable
from akg_compare.runtime import cache, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("action", choices=("info", "clear"), help="clear keeps the tuning records")


def run(arguments: argparse.Namespace) -> int:
    """Print where the kernels and records are and how many, or delete the kernels."""
    count = size = 0
    for entry in cache.entries():
        # Another process may be renaming or deleting it.
        with contextlib.suppress(FileNotFoundError):
            count, size = count + 1, size + entry.stat().st_size
            if arguments.action == "clear":
                entry.unlink()
    folder = printable(str(settings.cache_folder()))
    kernels = f"{_counted(count, 'kernel')}, {size / 1e6:.1f} MB, in {folder}"
    print(f"Deleted {kernels}" if arguments.action == "clear" else kernels)
    records = settings.tuning_folder()
    count = len(list(records.glob("[!.]*.json")))
    print(f"{_counted(count, 'tuning record')} in {printable(str(records))}")
    return 0


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
