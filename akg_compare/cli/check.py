"""`akg-compare check`: the bad values and the range of each tensor of one checkpoint."""

import argparse
import functools
import json

from akg_compare.cli.options import input_path
from akg_compare.cli.reports import FORMS, add_flags, add_output, add_repeated, with_page
from akg_compare.verify.check.findings import check
from akg_compare.verify.check.limits import TARGETS
from akg_compare.verify.check.table import lines_of
from akg_compare.verify.models.selection import NameFilter
from akg_compare.verify.terminal import print_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 all pass, 1 NaN, infinity, overflow or data not checked, "
        "2 bad usage or input."
    )
    parser.add_argument("file", type=input_path, help=FORMS)
    fits = f"also count what a cast would overflow or make 0: {', '.join(TARGETS)}"
    parser.add_argument("--fits", choices=TARGETS, metavar="DTYPE", help=fits)
    add_flags(parser, dequantize="multiply weights by the scales beside them first")
    names = parser.add_argument_group("which tensors (each option may be repeated)")
    add_repeated(names, "GLOB", include="check only the names that match")
    add_repeated(names, "GLOB", exclude="leave out the names or the files that match")
    add_output(parser)


def run(arguments: argparse.Namespace) -> int:
    """Check and report; return 1 if there are bad values."""
    globs = arguments.include, arguments.exclude
    selection = NameFilter((), *globs, is_command=True, dequantize=arguments.dequantize)
    checking = functools.partial(check, arguments.file, arguments.fits, selection)
    findings = with_page(arguments.html, checking, "akg_compare.verify.check.page")
    if arguments.json:
        print(json.dumps(findings.to_dict(), allow_nan=False))
    else:
        print_lines(functools.partial(lines_of, findings, arguments.all))
    return 0 if findings.ok else 1
