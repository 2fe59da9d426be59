"""`akg-compare export`: write a kernel's library, header and manifest."""

import argparse

from akg_compare.cli import calls
from akg_compare.cli.options import input_path
from akg_compare.verify.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    calls.add_schedule(parser)
    output = parser.add_argument("-o", "--output", type=input_path, required=True, metavar="FOLDER")
    output.help = "the folder to write"
    parser.add_argument("--name", help="the C function's name (default: `ac_` and the function's)")


def run(arguments: argparse.Namespace) -> int:
    kernel = calls.compiled(arguments)
    kernel.export(arguments.output, arguments.name)
    print(f"Wrote {printable(str(arguments.output))} for {kernel.target}")
    return 0
