"""`akg-compare show`: print a kernel's code."""

import argparse

from akg_compare.cli import calls

_COMMENT = {"llvm": ";", "cuda": "//", "ptx": "//"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    calls.add_schedule(parser)
    summary = "the last pass to run, such as te, schedule, tir (the default), llvm, asm, cuda, ptx"
    parser.add_argument("--as", dest="form", metavar="PASS", default="tir", help=summary)


def run(arguments: argparse.Namespace) -> int:
    """Print the code, under comments that say which schedule it has."""
    kernel = calls.compiled(arguments)
    source = kernel.source(arguments.form)
    schedule = "given" if arguments.schedule else "tuned" if kernel.is_tuned else "default"
    choices = ", ".join(f"{name}={value}" for name, value in kernel.choices.items())
    comment = _COMMENT.get(arguments.form, "#")
    print(f"{comment} {kernel.target}, {schedule} schedule\n{comment} {choices}\n{source}")
    return 0
