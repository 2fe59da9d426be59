"""The exceptions. Each derives from `Error` and from the built-in that NumPy would raise."""

import itertools
import sys
import traceback
import warnings


class Error(Exception):
    """Base class of the errors that akg-compare raises."""


class ShapeError(Error, ValueError):
    """Shapes that do not broadcast, a bad axis, or an `out` that cannot take the result."""


class DTypeError(Error, TypeError):
    """An operand, or a pair of them, whose type the operation does not take."""


class LabelError(ShapeError):
    """Operands whose labels or dimension names do not line up."""


class UnitError(DTypeError):
    """Quantities of different units meet."""


class DivisionByZeroError(Error, ZeroDivisionError):
    """An integer division met a zero divisor."""


class BinError(Error, ValueError):
    """`bincount` met a negative value, or one past its limit."""


class BoundsError(Error, IndexError):
    """An index is outside its axis, or there are more indices than axes."""


class DomainError(Error, ValueError):
    """An integer met a negative power, or a histogram a range that is not finite."""


class UndeterminedError(Error, ValueError):
    """A comparison of symbolic dimensions is true for some sizes and false for others."""


class TargetError(Error, RuntimeError):
    """A kernel cannot be built or run on this machine or device."""


class FormatError(Error, ValueError):
    """A file is missing, damaged or in a format that cannot be read."""


class OptionError(Error, ValueError):
    """An option or a setting has a value that means nothing."""


class ScalarOverflowError(Error, OverflowError):
    """A Python integer does not fit the dtype that it must take."""


class TraceError(Error, TypeError):
    """A fused function did something that cannot become part of a kernel."""


class GradientWarning(UserWarning):
    """A float result carries no gradient, though an operand had one."""


class FusionWarning(RuntimeWarning):
    """A step of a fused function ran in NumPy, on a large array."""


class LabelWarning(RuntimeWarning):
    """Operands with different labels were read by position."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the caller's line, however deep in this package the cause was found."""
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    own = itertools.takewhile(lambda name: str(name).partition(".")[0] == __package__, modules)
    warnings.warn(message, category, stacklevel=len([*own]) + 1)
