"""`akg-compare cache`: describe or empty the kernel cache."""

import argparse
import shutil

from akg_compare.runtime import cache, settings
from akg_compare.verify.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"), help="clear keeps the tuning records")


def run(arguments: argparse.Namespace) -> int:
    """Print where the kernels and records are and how many, or delete the kernels."""
    sizes = [status.st_size for status in cache.entries().values()]
    count, size = len(sizes), sum(sizes)
    if arguments.action == "clear":
        cache.trim(0)
        shutil.rmtree(settings.cache_folder() / "zig", ignore_errors=True)
    folder = printable(str(settings.cache_folder()))
    kernels = f"{counted(count, 'kernel')}, {size / 1e6:.1f} MB, in {folder}"
    print(f"Deleted {kernels}" if arguments.action == "clear" else kernels)
    records = settings.tuning_folder()
    count = len(list(records.glob("[!.]*.json")))
    print(f"{counted(count, 'tuning record')} in {printable(str(records))}")
    return 0
