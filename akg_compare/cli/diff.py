"""`akg-compare diff`: how two tensor files or checkpoints differ."""

import argparse
import functools
import json

from akg_compare.cli.options import input_path, output_file, tolerance
from akg_compare.diffing.measure import diff
from akg_compare.diffing.outcome import Outcome
from akg_compare.diffing.selection import Selection
from akg_compare.diffing.streaming import compare_pairs
from akg_compare.errors import OptionError
from akg_compare.formats.checkpoint import open_checkpoint
from akg_compare.formats.file_names import SUFFIXES
from akg_compare.runtime.storage import write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A pair matches when abs(actual - expected) <= atol + rtol * abs(expected). "
        "Exit status: 0 all match, 1 differences or weights not read, 2 bad usage or input."
    )
    forms = f"a file ({', '.join(SUFFIXES)}), the index of a sharded model, or a model folder"
    parser.add_argument("actual", type=input_path, help=forms)
    parser.add_argument("expected", type=input_path, help="the reference, in any of those forms")

    matching = parser.add_argument_group("what matches")
    matching.add_argument("--rtol", type=tolerance, help="relative tolerance (default: by dtype)")
    matching.add_argument("--atol", type=tolerance, help="absolute tolerance (default: by dtype)")
    matching.add_argument("--equal-nan", action="store_true", help="let NaN match NaN")

    names = parser.add_argument_group("which tensors (each option may be repeated)")
    for option, metavar, summary in (
        ("--strip-prefix", "PREFIX", "remove this from the start of names, on both sides"),
        ("--include", "GLOB", "compare only the names that match, once stripped"),
        ("--exclude", "GLOB", "leave out the names that match, once stripped, or unread files"),
    ):
        names.add_argument(option, action="append", default=[], metavar=metavar, help=summary)

    output = parser.add_argument_group("output")
    output.add_argument("--all", action="store_true", help="list every tensor that passes, too")
    output.add_argument("--json", action="store_true", help="print JSON instead of the table")
    page = "also write a page with a chart"
    output.add_argument("--html", type=output_file, metavar="FILE", help=page)


def run(arguments: argparse.Namespace) -> int:
    """Compare and report; return 1 if there are differences."""
    outcome = _compare_into_page(arguments) if arguments.html else _compare(arguments)
    if arguments.json:
        print(json.dumps(outcome.to_dict(), allow_nan=False))
    else:
        from akg_compare.diffing.table import print_table

        has_folder = arguments.actual.is_dir() or arguments.expected.is_dir()
        print_table(outcome, every_row=arguments.all, files_read=has_folder)
    return 0 if outcome.ok else 1


def _compare(arguments: argparse.Namespace) -> Outcome:
    selection = Selection(arguments.strip_prefix, arguments.include, arguments.exclude)
    options = {name: getattr(arguments, name) for name in ("rtol", "atol", "equal_nan")}
    paths = arguments.actual, arguments.expected
    with (
        open_checkpoint(*paths, arguments.exclude) as (actual, actual_files),
        open_checkpoint(*paths[::-1], arguments.exclude) as (expected, expected_files),
    ):
        rows = compare_pairs(selection.pair(actual, expected), functools.partial(diff, **options))
    return Outcome(rows, (actual_files, expected_files))


def _compare_into_page(arguments: argparse.Namespace) -> Outcome:
    from akg_compare.diffing.page import render_page

    if arguments.html.suffix.lower() in (*SUFFIXES, ".json"):
        cause = f"--html {arguments.html} would put a page in place of data"
        raise OptionError(f"{cause}; name a .html file")
    # The draft comes first, so that a folder that cannot be written fails before a long run.
    with write_whole(arguments.html) as draft:
        outcome = _compare(arguments)
        draft.write_text(render_page(outcome, arguments.actual, arguments.expected), "utf-8")
    return outcome
