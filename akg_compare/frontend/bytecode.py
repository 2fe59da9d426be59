"""Reads a function's bytecode for what operator overloading cannot see, such as `is`."""

import dis
import functools
import itertools
import linecache
import sys
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from akg_compare.frontend.table import words

LIBRARIES = {"numpy", "torch", "jax", "akg_compare", "ml_dtypes", "tvm", *sys.stdlib_module_names}
LIBRARIES |= {"cupy", "pandas", "polars", "pyarrow", "xarray", "pint", "astropy"}
# Python 3.14 lists the last among the steps on local variables.
_NAMING_STEPS = {*dis.hasname, *dis.hasfree, dis.opmap["LOAD_DEREF"]}
_WRITING_STEPS = words("""STORE_ATTR STORE_SUBSCR STORE_SLICE STORE_GLOBAL STORE_DEREF DELETE_ATTR
    DELETE_SUBSCR DELETE_GLOBAL DELETE_DEREF""")
_WRITING_NAMES = words("""append appendleft extend insert pop popleft popitem remove discard clear
    update setdefault sort reverse rotate setattr delattr setitem delitem fill copyto put putmask
    place at""")


class CodeSummary(NamedTuple):
    """What some code, and the code inside it, does."""

    # Each step that names a variable, an attribute or a key, with that name.
    steps: frozenset[tuple[str, str]]
    # The names and constants that are operands of `is`.
    identities: frozenset[str]
    # "writes", "handles" for an `except`, and "compares" for an `is` with no constant.
    traits: frozenset[str]


def package_of(value: object) -> str:
    """Return the top package of a module, a function or a class, or else of the value's class."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__")).partition(".")[0]
    name = value.__name__ if isinstance(value, type(sys)) else None
    kind = value if isinstance(value, type) else type(value)
    return str(name or kind.__module__).partition(".")[0]


def is_at_operator(frame: FrameType) -> bool:
    """Say whether a frame is running one of Python's binary operators."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("BINARY_OP", "COMPARE_OP")


def is_at_type_test(frame: Any) -> bool:
    """Say whether a frame of the user's is in a call of `isinstance`, or at a class pattern."""
    while frame.f_code.co_name == "__instancecheck__":
        frame = frame.f_back
    return is_users_frame(frame) and frame.f_lasti in _type_tests(frame.f_code)


@functools.lru_cache(maxsize=1024)
def _type_tests(code: CodeType) -> set[int]:
    own: list[Any] = [*dis.get_instructions(code)]
    # A call starts in the source where the name of its function does.
    starts = {
        n.positions[::2] for n in own if (n.opname, n.argval) == ("LOAD_GLOBAL", "isinstance")
    }
    calls = (n for n in own if n.opname in ("PRECALL", "CALL") and n.positions.col_offset)
    found = {each.offset for each in calls if each.positions[::2] in starts}
    return found | {each.offset for each in own if each.opname == "MATCH_CLASS"}


def is_users_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


def is_users(value: object) -> bool:
    return type(value) is FunctionType and package_of(value) not in LIBRARIES


def is_set(cell: CellType) -> bool:
    return cell != CellType()


@functools.lru_cache(maxsize=1024)
def read(code: CodeType) -> CodeSummary:
    own = [*dis.get_instructions(code)]
    steps = {(n.opname, n.argval) for n in own if n.opcode in _NAMING_STEPS}
    tests = [own[max(at - 2, 0) : at] for at, step in enumerate(own) if step.opname == "IS_OP"]
    # Python 3.14 itself asks whether the `all` of `all(x for ...)` is the built-in one.
    tests = [n for n in tests if [each.opname for each in n] != ["COPY", "LOAD_COMMON_CONSTANT"]]
    names = {name for _, name in steps}
    # Keywords and the names of columns are constants.
    constants = (n for each in code.co_consts for n in (each if type(each) is tuple else [each]))
    steps |= {("LOAD_CONST", each) for each in constants if type(each) is str and len(each) < 99}
    has = {
        "writes": ("LOAD_CONST", "out") in steps or any(map(writes, own)),
        "handles": "suppress" in names
        or any(
            step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
            for step, following in itertools.pairwise(own)
        ),
        "compares": not names.isdisjoint(("id", "is_", "is_not"))
        or any(all(n.opname != "LOAD_CONST" for n in pair[-1:]) for pair in tests),
    }
    identities = {str(each.argval) for pair in tests for each in pair}
    identities |= {"None" for step in own if step.opname.endswith("_NONE")}
    parts = [CodeSummary(frozenset(steps), frozenset(identities), frozenset(filter(has.get, has)))]
    parts += (read(each) for each in code.co_consts if isinstance(each, CodeType))
    return CodeSummary(*(frozenset().union(*each) for each in zip(*parts, strict=True)))


def writes(step: dis.Instruction) -> bool:
    name = step.argval if step.opcode in dis.hasname else ""
    is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    is_named = name in _WRITING_NAMES or (name.endswith("_") and len(name) > 2)
    return step.opname in _WRITING_STEPS or is_augmented or is_named


def place(file: str, line: int) -> str:
    """Return the end of an error message that names a line."""
    return f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()


def place_of(function: object) -> str:
    """Name a function's first line that may write, or else its first."""
    if (code := getattr(function, "__code__", None)) is None:
        return ""
    found = (n.positions for n in dis.get_instructions(code) if writes(n))
    line = next((each.lineno for each in found if each and each.lineno), code.co_firstlineno)
    return place(code.co_filename, line)
