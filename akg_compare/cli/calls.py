"""The arguments that name a call, which `show`, `export` and `tune` share."""

import argparse
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import akg_compare as ac
from akg_compare.cli.options import add_operator_options, number, operator_options
from akg_compare.compiler.export.design import is_tvms
from akg_compare.dtypes import WEAK_TYPES
from akg_compare.errors import FormatError, OptionError, TraceError
from akg_compare.ir.operators import OPERATORS

_SCALARS = {kind.__name__: kind(1) for kind in WEAK_TYPES}


def add_arguments(parser: argparse.ArgumentParser, is_required: bool = True) -> None:
    functions = "an operator's name, or FILE.py:FUNCTION, which runs that file"
    parser.add_argument(
        "function", nargs=None if is_required else "?", metavar="FUNCTION", help=functions
    )
    specs = "DTYPE:SIZES, as in float32:n,3, or float32: for rank 0"
    specs += "; or int, float, bool, complex or a number for a run-time scalar"
    specs += ". A function from te.create_prim_func needs none"
    parser.add_argument("specs", nargs="*", default=[], type=_spec, metavar="SPEC", help=specs)
    targets = "cpu (this one), cuda, x86-64-v2, -v3, -v4, aarch64, or sm_80 and later"
    parser.add_argument("--target", default="cpu", help=targets)
    where = "the mask of a reduction, which becomes the last input"
    add_operator_options(parser).add_argument("--where", type=_spec, metavar="SPEC", help=where)


def add_schedule(parser: argparse.ArgumentParser) -> None:
    summary = "set some of the choices that `show` lists, as in lanes=16,prefetch=0"
    parser.add_argument(
        "--schedule", type=_choices, action="extend", metavar="CHOICES", help=summary
    )


def function_of(arguments: argparse.Namespace) -> tuple[Callable[..., object], dict[str, Any]]:
    name = arguments.function
    if name in (*OPERATORS, "diff"):
        function = getattr(ac, name)
    elif ":" in name:
        function = _from_file(*name.rsplit(":", 1))
    else:
        cause = f"{name} is not an operator"
        raise OptionError(f"{cause}; use FILE.py:FUNCTION or one of {', '.join(OPERATORS)}")
    if is_tvms(function):
        # It takes no options.
        return function, operator_options(arguments, lambda: None, name)
    if not arguments.specs:
        raise OptionError(f"{name} needs a SPEC for each input, as in float32:n,3")
    return function, operator_options(arguments, function, name)


def compiled(arguments: argparse.Namespace) -> ac.Kernel:
    function, options = function_of(arguments)
    options |= {"schedule": dict(arguments.schedule)} if arguments.schedule else {}
    try:
        return ac.compile(function, *arguments.specs, target=arguments.target, **options)
    except (ac.Error, MemoryError, OSError):
        raise
    except Exception as error:
        if arguments.function in OPERATORS:
            raise
        raise TraceError(f"{arguments.function} raised {error!r}; fix it first") from error


def _from_file(file: str, name: str) -> Callable[..., object]:
    if not Path(file).is_file():
        cause = f"{file} is not a file"
        raise FormatError(f"{cause}; give the path of the Python file that defines {name}")
    # As for a script, its neighbours can be imported.
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        module = runpy.run_path(file, run_name=Path(file).stem)
    except (Exception, SystemExit) as error:
        raise FormatError(f"running {file} raised {error!r}; fix the file first") from error
    if not (callable(module.get(name)) or is_tvms(module.get(name))):
        raise OptionError(f"{file} defines no function {name!r}; check the name after the colon")
    return module[name]


def _spec(text: str) -> ac.Spec | complex:
    dtype, is_array, sizes = text.strip().partition(":")
    if not is_array:
        if (scalar := _SCALARS.get(dtype, number(dtype))) is not None:
            return scalar
        cause = f"{dtype!r} is not a spec"
        raise argparse.ArgumentTypeError(f"{cause}; write DTYPE:SIZES, as in float32:n,3")
    words = [word.strip() for word in sizes.removesuffix(",").split(",")] if sizes else []
    try:
        return ac.Spec([int(w) if re.fullmatch("-?[0-9]{1,30}", w) else w for w in words], dtype)
    except ac.Error as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from None


def _choices(text: str) -> list[tuple[str, int]]:
    found = [re.fullmatch(r"\s*([\w ]+?)\s*=\s*([0-9]{1,18})\s*", each) for each in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of choices, as in lanes=16,run=512"
        )
    return [(each[1], int(each[2])) for each in found if each]
