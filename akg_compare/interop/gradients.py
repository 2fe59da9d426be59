"""Says, once for each line of the user's, that a result has lost a gradient."""

import inspect
import warnings
from types import FrameType

from akg_compare.errors import GradientWarning

_NOT_THE_USERS = ("akg_compare", "torch", "jax", "contextlib", "functools")
_warned: set[tuple[str, int]] = set()


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_generated = frame.f_code.co_filename.startswith("<") and package != "__main__"
    return not (is_generated or package in _NOT_THE_USERS)


def warn(detaching: str) -> None:
    """`detaching` is the library's own way to drop a gradient on purpose."""
    frame, level = inspect.currentframe(), 1
    while frame and not _is_users(frame):
        frame, level = frame.f_back, level + 1
    line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
    if line not in _warned:
        warnings.warn(
            "an operand has a gradient, but akg-compare's float result carries none; compute "
            f"just the mask here and apply it with the library's own where, or pass {detaching}",
            GradientWarning,
            level,
        )
        # Not before, so that a filter which makes it an error always does.
        _warned.add(line)
