"""Types of command-line values that several subcommands take."""

from __future__ import annotations

import argparse
import math
from pathlib import Path


def tolerance(text: str) -> float:
    """Parse a number that is not negative and not NaN."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a number of 0 or more")
    return value


def input_path(text: str) -> Path:
    """Parse a path. An empty one, as from an unset shell variable, is not the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def output_file(text: str) -> Path:
    """Parse the path of a file to write. It is replaced whole, which would destroy a device."""
    path = input_path(text)
    if path.exists() and not path.is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a regular file, so it cannot be replaced")
    return path
