"""`akg-compare diff`: how two tensor files or checkpoints differ."""

import argparse
import dataclasses
import functools
import json
from typing import Any

from akg_compare.cli.options import input_path, number, output_file, page_draft, tolerance
from akg_compare.errors import OptionError
from akg_compare.verify.formats.registry import SUFFIXES
from akg_compare.verify.models.comparison import compare
from akg_compare.verify.models.criteria import BY_NAME, GATES, Criteria, Rules, bound_of
from akg_compare.verify.models.outcome import ORDERS
from akg_compare.verify.models.result import DiffResult
from akg_compare.verify.models.selection import Renaming, Selection, renaming
from akg_compare.verify.models.table import print_table

_GATES = {
    "min_snr": ("DB", "the lowest signal-to-noise ratio"),
    "min_cosine": ("X", "the lowest cosine between the two tensors"),
    "max_ulp": ("N", "the most steps of the narrower dtype between a pair"),
    "max_mismatch_share": ("X", "the share of pairs, 0 to 1, that may be outside the tolerance"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A pair matches when abs(actual - expected) <= atol + rtol * abs(expected). "
        "Exit status: 0 all pass, 1 differences or data not compared, 2 bad usage or input."
    )
    forms = f"a file ({', '.join(SUFFIXES)}), the index of a sharded model, or a model folder"
    parser.add_argument("actual", type=input_path, help=forms)
    parser.add_argument("expected", type=input_path, help="the reference, in any of those forms")

    matching = parser.add_argument_group("what matches")
    matching.add_argument("--rtol", type=tolerance, help="relative tolerance (default: by dtype)")
    matching.add_argument("--atol", type=tolerance, help="absolute tolerance (default: by dtype)")
    for option, summary in (
        ("--exact", "set both tolerances to 0, and fail settings that differ"),
        ("--equal-nan", "let NaN match NaN"),
        ("--check-dtype", "fail a tensor whose two dtypes differ"),
        ("--ignore-missing", "pass a name that only one side has, if half of the elements meet"),
    ):
        matching.add_argument(option, action="store_true", help=summary)
    matching.add_argument(
        "--tolerance",
        action="append",
        default=[],
        type=_by_pattern,
        metavar="GLOB:rtol=X,atol=Y",
        help="other tolerances or gates for the names that match; may be repeated",
    )

    gates = parser.add_argument_group("gates (they replace the default tolerances)")
    for name, (metavar, summary) in _GATES.items():
        flag = f"--{name.replace('_', '-')}"
        gates.add_argument(flag, type=functools.partial(_gate, name), metavar=metavar, help=summary)

    names = parser.add_argument_group("which tensors (each option may be repeated)")
    for option, metavar, summary in (
        ("--strip-prefix", "PREFIX", "remove this from the start of names, on both sides"),
        ("--include", "GLOB", "compare only the names that match, once renamed"),
        (
            "--exclude",
            "GLOB",
            "leave out the names, once renamed, and settings or files that match",
        ),
    ):
        names.add_argument(option, action="append", default=[], metavar=metavar, help=summary)
    names.add_argument(
        "--rename",
        action="append",
        default=[],
        type=_renaming,
        metavar="REGEX=REPLACEMENT",
        help="rewrite the names of both sides, once stripped, as re.sub does",
    )

    forms_group = parser.add_argument_group("other forms of one model")
    forms_group.add_argument(
        "--transpose",
        action="append",
        default=[],
        metavar="GLOB",
        help="transpose the tensors of ACTUAL whose names match; may be repeated",
    )
    for option, summary in (
        ("--match-values", "pair the tensors that names leave over by content, transposed or not"),
        ("--dequantize", "multiply each weight by the scales that are stored beside it"),
    ):
        forms_group.add_argument(option, action="store_true", help=summary)

    output = parser.add_argument_group("output")
    order = (
        "worst status and error first (default), lowest SNR first, the model's order, or by name"
    )
    output.add_argument("--sort", choices=ORDERS, default="worst", help=order)
    output.add_argument("--all", action="store_true", help="list every tensor that passes, too")
    output.add_argument("--json", action="store_true", help="print JSON instead of the table")
    page = "also write a page with charts"
    output.add_argument("--html", type=output_file, metavar="FILE", help=page)


def run(arguments: argparse.Namespace) -> int:
    """Compare and report; return 1 if there are differences."""
    result = _compare_into_page(arguments) if arguments.html else _compare(arguments)
    if arguments.json:
        print(json.dumps(result.to_dict(arguments.sort), allow_nan=False))
    else:
        has_folder = arguments.actual.is_dir() or arguments.expected.is_dir()
        print_table(result, arguments.sort, every_row=arguments.all, files_read=has_folder)
    return 0 if result.ok else 1


def _gate(name: str, text: str) -> float:
    try:
        return bound_of(name, text if (value := number(text)) is None else value)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _renaming(text: str) -> Renaming:
    # A pattern may hold the sign, as a lookahead does.
    pattern, _, replacement = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not REGEX=REPLACEMENT")
    try:
        return renaming(pattern, replacement)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _by_pattern(text: str) -> tuple[str, dict[str, Any]]:
    glob, _, settings = text.rpartition(":")
    options: dict[str, Any] = {}
    for key, is_set, value in (each.partition("=") for each in settings.split(",")):
        name = key.strip().replace("-", "_")
        if not (glob and is_set and name in BY_NAME):
            form = f"GLOB:NAME=VALUE,... with names from {', '.join(BY_NAME)}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {form}")
        parse = functools.partial(_gate, name) if name in GATES else tolerance
        options[name] = None if value.strip().lower() == "none" else parse(value)
    return glob.strip(), options


def _compare(arguments: argparse.Namespace) -> DiffResult:
    if arguments.exact and (arguments.rtol, arguments.atol) != (None, None):
        raise OptionError("--exact sets --rtol and --atol to 0; omit it or them")
    rtol, atol = (0.0, 0.0) if arguments.exact else (arguments.rtol, arguments.atol)
    usual = Criteria(rtol, atol, arguments.equal_nan, {}, arguments.check_dtype)
    usual = usual.changed(**{name: getattr(arguments, name) for name in GATES})
    options = {each.name for each in dataclasses.fields(Selection)} & vars(arguments).keys()
    selection = Selection(is_command=True, **{name: getattr(arguments, name) for name in options})
    sides = arguments.actual, arguments.expected
    rules = Rules(usual, arguments.tolerance)
    return compare(*sides, rules, selection, arguments.ignore_missing, arguments.exact)


def _compare_into_page(arguments: argparse.Namespace) -> DiffResult:
    from akg_compare.verify.models.page import render_page

    with page_draft(arguments.html) as draft:
        result = _compare(arguments)
        draft.write_text(render_page(result), "utf-8")
    return result
