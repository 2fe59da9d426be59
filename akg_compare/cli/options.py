"""Values and options that several subcommands take."""

import argparse
import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from akg_compare.errors import OptionError
from akg_compare.ir.quantiles import METHODS
from akg_compare.verify.text import spelled

_OPTIONS = ["tolerance", "equal_nan", "rtol", "atol", "rounding_mode", "dtype"]
_OPTIONS += ["axis", "keepdims", "initial", "where", "invert", "side", "minlength", "method"]


def number(text: str) -> int | float | complex | None:
    """Parse a number of the narrowest Python type that reads it, or return None."""
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None


def tolerance(text: str) -> float:
    """Parse a number that is not negative and not NaN."""
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a number of 0 or more")


def input_path(text: str) -> Path:
    """Parse a path. An empty one, as from an unset shell variable, is not the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def output_file(text: str) -> Path:
    """Parse the path of a file to write. It is replaced whole, which would destroy a device."""
    path = input_path(text)
    if path.exists() and not path.is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a regular file, so it cannot be replaced")
    return path


def add_operator_options(parser: argparse.ArgumentParser) -> argparse._ActionsContainer:
    """Declare the operators' options, and return their group."""
    options = parser.add_argument_group("options, for the operators that take them")
    options.add_argument("--tolerance", type=tolerance, help="a smaller difference is equal")
    options.add_argument("--equal-nan", action="store_true", default=None, help="NaN matches NaN")
    options.add_argument("--rtol", type=tolerance, help="relative tolerance of isclose")
    options.add_argument("--atol", type=tolerance, help="absolute tolerance of isclose")
    options.add_argument("--rounding-mode", choices=("trunc", "floor"), help="rounding of divide")
    options.add_argument("--dtype", help="the result's dtype; a comparison gives 1 and 0")
    options.add_argument("--axis", type=_axes, help="the axes of a reduction, as in 0,2")
    options.add_argument("--keepdims", action="store_true", default=None, help="keep those axes")
    options.add_argument("--initial", type=_number, help="what max or min starts from")
    options.add_argument("--invert", action="store_true", default=None, help="negate isin")
    options.add_argument("--side", choices=("left", "right"), help="the side of searchsorted")
    options.add_argument("--minlength", type=int, help="the fewest bins of bincount")
    options.add_argument("--method", choices=METHODS, help="how quantile goes between elements")
    return options


def _number(text: str) -> int | float | complex:
    if (value := number(text)) is None:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a number")
    return value


def _axes(text: str) -> int | tuple[int, ...]:
    try:
        return tuple(int(word) for word in text.split(",")) if "," in text else int(text)
    except ValueError:
        problem = f"{text.strip()!r} is not a list of axes, as in 0,2"
        raise argparse.ArgumentTypeError(problem) from None


def operator_options(
    arguments: argparse.Namespace, function: Callable[..., object], name: str
) -> dict[str, Any]:
    """Return the options that were given, after checking that `function` takes them."""
    parameters = inspect.signature(function).parameters
    taken = [each for each in _OPTIONS if each in parameters and hasattr(arguments, each)]
    given = {each: getattr(arguments, each, None) for each in _OPTIONS}
    options = {each: value for each, value in given.items() if value is not None}
    for option in options:
        if option not in taken:
            fix = (
                f"it takes {', '.join(spelled(n, True) for n in taken)}"
                if taken
                else "it takes no options"
            )
            raise OptionError(f"{name} does not take {spelled(option, True)}; {fix}")
    if name == "astype" and "dtype" not in options:
        raise OptionError("astype needs --dtype")
    return options
