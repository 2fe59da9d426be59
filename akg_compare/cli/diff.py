"""`akg-compare diff`: how two tensor files or checkpoints differ."""

import argparse
import dataclasses
import functools
import json

from akg_compare.cli.options import input_path, number, tolerance
from akg_compare.cli.reports import FORMS, add_flags, add_output, add_repeated, with_page
from akg_compare.errors import OptionError
from akg_compare.verify.models.comparison import compare
from akg_compare.verify.models.criteria import BY_NAME, GATES, Criteria, Pattern, bound_of
from akg_compare.verify.models.outcome import ORDERS
from akg_compare.verify.models.result import DiffResult
from akg_compare.verify.models.selection import NameFilter, Renaming, renaming
from akg_compare.verify.models.table import lines_of
from akg_compare.verify.terminal import print_lines
from akg_compare.verify.text import spelled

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
    parser.add_argument("actual", type=input_path, help=FORMS)
    parser.add_argument("expected", type=input_path, help="the reference, in any of those forms")

    matching = parser.add_argument_group("what matches")
    matching.add_argument("--rtol", type=tolerance, help="relative tolerance (default: by dtype)")
    matching.add_argument("--atol", type=tolerance, help="absolute tolerance (default: by dtype)")
    add_flags(
        matching,
        exact="set both tolerances to 0, and fail settings that differ",
        equal_nan="let NaN match NaN",
        check_dtype="fail a tensor whose two dtypes differ",
        ignore_missing="pass a name that only one side has, if half of the elements meet",
    )
    by_name = "other tolerances or gates for the names that match; may be repeated"
    add_repeated(matching, "GLOB:rtol=X,atol=Y", _by_pattern, tolerance=by_name)

    baseline = "a run in the same precision that is known to be right; errors may be twice its own"
    matching.add_argument("--baseline", type=input_path, metavar="PATH", help=baseline)
    where = (
        "a file of one mask: compare where it is true, in the tensors whose leading axes it fits"
    )
    matching.add_argument("--where", type=input_path, metavar="FILE", help=where)

    gates = parser.add_argument_group("gates (they replace the default tolerances)")
    for name, (metavar, summary) in _GATES.items():
        flag = spelled(name, True)
        gates.add_argument(flag, type=functools.partial(_gate, name), metavar=metavar, help=summary)

    names = parser.add_argument_group("which tensors (each option may be repeated)")
    add_repeated(names, "PREFIX", strip_prefix="remove this from the start of names, on both sides")
    add_repeated(
        names,
        "GLOB",
        include="compare only the names that match, once renamed",
        exclude="leave out the names, once renamed, and settings or files that match",
    )
    rename = "rewrite the names of both sides, once stripped, as re.sub does"
    add_repeated(names, "REGEX=REPLACEMENT", _renaming, rename=rename)

    forms = parser.add_argument_group("other forms of one model")
    transpose = "transpose the tensors of ACTUAL whose names match; may be repeated"
    add_repeated(forms, "GLOB", transpose=transpose)
    add_flags(
        forms,
        match_values="pair the tensors that names leave over by content, transposed or not",
        dequantize="multiply each weight by the scales that are stored beside it",
    )

    order = "worst status and error first (default), lowest SNR first, the model's order, or name"
    add_output(parser).add_argument("--sort", choices=ORDERS, default="worst", help=order)


def run(arguments: argparse.Namespace) -> int:
    """Compare and report; return 1 if there are differences."""
    result = with_page(
        arguments.html, lambda: _compare(arguments), "akg_compare.verify.models.page"
    )
    if arguments.json:
        print(json.dumps(result.to_dict(arguments.sort), allow_nan=False))
    else:
        has_folder = arguments.actual.is_dir() or arguments.expected.is_dir()
        print_lines(functools.partial(lines_of, result, arguments.sort, arguments.all, has_folder))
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


def _by_pattern(text: str) -> Pattern:
    glob, _, settings = text.rpartition(":")
    options: dict[str, float | None] = {}
    for key, is_set, value in (each.partition("=") for each in settings.split(",")):
        name = key.strip().replace("-", "_")
        if not (glob and is_set and name in BY_NAME):
            form = f"GLOB:NAME=VALUE,... with names from {', '.join(BY_NAME)}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {form}")
        parse = functools.partial(_gate, name) if name in GATES else tolerance
        options[name] = None if value.strip().lower() == "none" else parse(value)
    return glob.strip(), options


def _compare(arguments: argparse.Namespace) -> DiffResult:
    given = vars(arguments)
    within = arguments.rtol, arguments.atol, arguments.equal_nan
    usual = Criteria.of(within, (given[name] for name in GATES), arguments.check_dtype)
    options = {each.name for each in dataclasses.fields(NameFilter)} & given.keys()
    selection = NameFilter(is_command=True, **{name: given[name] for name in options})
    rest = arguments.tolerance, arguments.ignore_missing, arguments.exact
    beside = {"baseline": arguments.baseline, "where": arguments.where}
    return compare(arguments.actual, arguments.expected, usual, selection, *rest, **beside)
