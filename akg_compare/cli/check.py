"""`akg-compare check`: the bad values and the range of each tensor of one checkpoint."""

import argparse
import functools
import json

from akg_compare.cli.options import input_path, output_file, page_draft
from akg_compare.verify.check.findings import check
from akg_compare.verify.check.limits import TARGETS
from akg_compare.verify.check.table import lines_of
from akg_compare.verify.formats.registry import SUFFIXES
from akg_compare.verify.models.selection import Selection
from akg_compare.verify.terminal import print_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 all pass, 1 NaN, infinity, overflow or data not checked, "
        "2 bad usage or input."
    )
    forms = f"a file ({', '.join(SUFFIXES)}), the index of a sharded model, or a model folder"
    parser.add_argument("file", type=input_path, help=forms)
    fits = f"also count what a cast would overflow or make 0: {', '.join(TARGETS)}"
    parser.add_argument("--fits", choices=TARGETS, metavar="DTYPE", help=fits)
    scales = "multiply weights by the scales beside them first"
    parser.add_argument("--dequantize", action="store_true", help=scales)

    names = parser.add_argument_group("which tensors (each option may be repeated)")
    for option, summary in (
        ("--include", "check only the names that match"),
        ("--exclude", "leave out the names or the files that match"),
    ):
        names.add_argument(option, action="append", default=[], metavar="GLOB", help=summary)

    output = parser.add_argument_group("output")
    output.add_argument("--all", action="store_true", help="list every tensor that passes, too")
    output.add_argument("--json", action="store_true", help="print JSON instead of the table")
    output.add_argument("--html", type=output_file, metavar="FILE", help="also write a page")


def run(arguments: argparse.Namespace) -> int:
    """Check and report; return 1 if there are bad values."""
    globs = arguments.include, arguments.exclude
    selection = Selection((), *globs, is_command=True, dequantize=arguments.dequantize)
    if arguments.html:
        from akg_compare.verify.check.page import render_page

        with page_draft(arguments.html) as draft:
            findings = check(arguments.file, arguments.fits, selection)
            draft.write_text(render_page(findings), "utf-8")
    else:
        findings = check(arguments.file, arguments.fits, selection)
    if arguments.json:
        print(json.dumps(findings.to_dict(), allow_nan=False))
    else:
        print_lines(functools.partial(lines_of, findings, arguments.all))
    return 0 if findings.ok else 1
