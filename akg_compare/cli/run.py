"""`akg-compare run`: an operator on .npy files and numbers."""

import argparse
import os
from pathlib import Path

import numpy as np

import akg_compare as ac
from akg_compare.cli.options import add_operator_options, number, operator_options, output_file
from akg_compare.dtypes import name_of, to_numpy
from akg_compare.errors import FormatError, OptionError
from akg_compare.ir.operators import OPERATORS
from akg_compare.runtime.storage import write_whole
from akg_compare.verify.formats.numpy.npy import map_npy

# Operands that are given as flags.
_FLAGS = ("minlength",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # A file holds one array, and `argwhere` gives what `nonzero` does.
    names = [name for name in OPERATORS if name not in ("nonzero", "topk")]
    parser.add_argument("operator", choices=names, metavar="OPERATOR", help=", ".join(names))
    operand = (
        "a .npy file, a number such as 3, -1e5, -inf, nan, 1+2j or true, or a list as in 1,2,5"
    )
    parser.add_argument("operands", nargs="+", metavar="OPERAND", help=operand)
    output = "save the result as a .npy file"
    parser.add_argument("-o", "--output", type=output_file, metavar="FILE", help=output)
    parser.add_argument("--count", action="store_true", help="print how many results are true")
    where = "a .npy file of bools: the elements that a reduction takes"
    add_operator_options(parser).add_argument("--where", metavar="FILE", help=where)


def run(arguments: argparse.Namespace) -> int:
    """Apply the operator, and print, count or save the result."""
    function = getattr(ac, arguments.operator)
    options = operator_options(arguments, function, arguments.operator)
    parameters = [each for each in OPERATORS[arguments.operator].parameters if each not in _FLAGS]
    if len(arguments.operands) != len(parameters):
        wanted, count = ", ".join(parameters), len(arguments.operands)
        raise OptionError(f"{arguments.operator} takes the operands {wanted}, but got {count}")
    if arguments.output:
        _require_npy(arguments.output, arguments.dtype)
    operands = [_read_operand(word) for word in arguments.operands]
    options |= {"where": _read_operand(options["where"])} if "where" in options else {}
    try:
        if arguments.output:
            # An input of the same name stays mapped: the draft takes its name, not its bytes.
            with write_whole(arguments.output) as draft, draft.open("wb") as file:
                result = function(*operands, **options)
                np.save(file, result, allow_pickle=False)
            if arguments.count:
                print(int(ac.count(result)))
        elif arguments.count:
            counted = ac.fuse(lambda *values: ac.count(function(*values, **options)), strict=True)
            print(int(counted(*operands)))
        else:
            print(function(*operands, **options))
    except (ac.Error, OverflowError) as error:
        # The operator knows its operands only by their parameters.
        given = zip(parameters, arguments.operands, strict=True)
        legend = ", ".join(f"{parameter} is {word.strip()}" for parameter, word in given)
        raise OptionError(f"{error} ({legend})") from error
    return 0


def _read_operand(word: str) -> object:
    if (value := _scalar(word)) is not None:
        return value
    if not os.path.lexists(word):
        if None not in (listed := [_scalar(each) for each in word.removesuffix(",").split(",")]):
            return listed
        cause = f"{word!r} is neither a number nor a file that exists"
        raise FormatError(f"{cause}; check the path, or write a list as in 1,2,5")
    return map_npy(Path(word))


def _scalar(word: str) -> complex | None:
    return word.lower() == "true" if word.lower() in ("true", "false") else number(word)


def _require_npy(output: Path, dtype: str | None) -> None:
    if output.suffix.lower() != ".npy":
        raise OptionError(f"-o {output} would hold the .npy format; end its name in .npy")
    if dtype is not None and to_numpy(name_of(dtype, "--dtype")).isbuiltin != 1:
        raise OptionError(f"a .npy file cannot record --dtype {dtype}; choose one of NumPy's own")
