"""Reads a function's code for the steps that no traced value would hear of."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_LIBRARIES = {"numpy", "torch", "jax", "akg_compare", "ml_dtypes", "tvm", *sys.stdlib_module_names}
_LIBRARIES |= {"pandas", "polars", "pyarrow", "xarray", "pint", "astropy"}


class Reach(NamedTuple):
    """What a function and its plain helpers name, compare with `is`, and read from outside."""

    names: set[str]
    identities: set[str]
    values: list[Any]


def is_users(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


def is_set(cell: CellType) -> bool:
    return cell != CellType()


@functools.lru_cache(maxsize=1024)
def steps(code: CodeType) -> frozenset[tuple[str, Any]]:
    """Return each step of some code and the code inside it that names a variable or attribute.

    A name or a constant that is an operand of `is` also counts as a step `IS_OP`.
    """
    own = [*dis.get_instructions(code)]
    found = {(n.opname, n.argval) for n in own if n.opcode in (*dis.hasname, *dis.hasfree)}
    for at, step in enumerate(own):
        if step.opname == "IS_OP":
            found |= {("IS_OP", str(n.argval)) for n in own[max(at - 2, 0) : at]}
    return frozenset(found).union(*(steps(n) for n in code.co_consts if isinstance(n, CodeType)))


def identities(function: Any) -> set[str]:
    return {name for step, name in steps(function.__code__) if step == "IS_OP"}


def reach(function: Any) -> Reach:
    found, seen = Reach(set(), set(), [getattr(function, "__func__", function)]), set()
    for each in found.values:
        if is_users(each) and each not in seen:
            seen.add(each)
            names = {name for _, name in steps(each.__code__)}
            found.names.update(names)
            found.identities.update(identities(each))
            found.values.extend(_read_by(each, names))
    return found


def _read_by(function: Any, names: set[str]) -> Iterator[Any]:
    yield from (function.__globals__.get(name) for name in names)
    yield from (cell.cell_contents for cell in function.__closure__ or () if is_set(cell))
