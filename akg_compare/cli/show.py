"""`akg-compare show`: print a kernel's code."""

import argparse

from akg_compare.cli import calls

_COMMENT = {"tir": "#", "llvm": ";", "asm": "#", "cuda": "//", "ptx": "//"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    summary = "the form of the code (default: tir)"
    parser.add_argument("--as", dest="form", choices=_COMMENT, default="tir", help=summary)


def run(arguments: argparse.Namespace) -> int:
    """Print the code, under a comment that says which schedule it has."""
    kernel = calls.compiled(arguments)
    source = kernel.source(arguments.form)
    schedule = "tuned" if kernel.is_tuned else "default"
    print(f"{_COMMENT[arguments.form]} {kernel.target}, {schedule} schedule\n{source}")
    return 0
