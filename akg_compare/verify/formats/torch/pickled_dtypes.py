"""NumPy's dtypes in a pickle."""

import re
from collections.abc import Iterator

import numpy as np

from akg_compare.dtypes import DTYPES, to_numpy
from akg_compare.verify.formats.torch.inert_pickle import Name, Pickled, Placeholder

_MAX_FIELDS = 256
_CODES = {
    np.dtype(name).str[1:]: name for name in DTYPES if not name.startswith(("bfloat", "float8"))
}


def code_of(spelled: object) -> str | None:
    """Return what a dtype calls itself, such as "V12" or "int4", or None if it is no dtype."""
    match spelled:
        case Placeholder(kind="numpy.dtype", args=(str(code) | Name(text=code), _, _)):
            return code[:100].removeprefix("ml_dtypes.")
    return None


def numeric_dtype(spelled: Pickled) -> np.dtype | None:
    """Return a dtype if it has arithmetic here."""
    match code_of(spelled), getattr(spelled, "states", ()):
        case str(code), [tuple(state)] if code in _CODES:
            dtype = to_numpy(_CODES[code])
            return dtype.newbyteorder(">") if state[1:2] == (">",) else dtype
        case str(code), [tuple(state)] if code in DTYPES and state[1:2] != (">",):
            return to_numpy(code)
    return None


def any_dtype(spelled: object) -> np.dtype | None:
    """Return a dtype of numbers, records, times or text, if NumPy can make it from its parts."""
    try:
        return _made(spelled, iter(range(_MAX_FIELDS, 0, -1)))
    except (KeyError, OverflowError, TypeError, ValueError):
        return None


def _made(spelled: Pickled, budget: Iterator[int]) -> np.dtype:
    if not next(budget, 0):  # Fields may share a dtype, or have that of their record.
        raise ValueError
    if (numeric := numeric_dtype(spelled)) is not None:
        return numeric
    if not re.fullmatch(r"[SUVMmfc][0-9]{1,9}|numpy\.record", code := code_of(spelled) or ""):
        raise ValueError
    match spelled.states:
        case [(_, _, (base, tuple(shape)), *_)] if all(type(size) is int for size in shape):
            return np.dtype((_made(base, budget), shape))
        case [(_, _, None, tuple(), Placeholder(pairs=pairs), int(size), *_)]:
            names, formats, offsets = [], [], []
            for name, (dtype, offset, *_) in pairs:
                if type(name) is not str or type(offset) is not int:
                    raise ValueError
                names.append(name[:1000])
                formats.append(_made(dtype, budget))
                offsets.append(offset)
            return np.dtype(
                {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
            )
        case [(_, str(order), *_, (_, (unit, int(count), _, _)))] if code[0] in "Mm":
            match unit:
                case bytes():
                    return np.dtype(f"{order[:1]}{code}[{count}{unit[:9].decode()}]")
                case str(text) | Placeholder(args=(str(text),)):
                    return np.dtype(f"{order[:1]}{code}[{count}{text[:9]}]")
        case [(_, str(order), None, None, *_)]:
            return np.dtype(order[:1] + code)
    raise ValueError
