"""Finds the user's own names and lines, for `explain` and for the reasons that it gives."""

import dis
import inspect
import itertools
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from akg_compare.frontend import bytecode

_LONGEST_NAME = 60
# A statement that binds one variable, with a NUL on each side of the step.
_BINDING = re.compile(r"\s*(?:(\w+)\s*(?::[^=]+)?=\s*\0.*\0\s*(?:#.*)?|\0(\w+)\s*[-+*/%&|^<>]+=.*)")


class Origin(NamedTuple):
    """A step of the user's: the variable that it binds, or else its text."""

    name: str
    file: str
    line: int


class Read(NamedTuple):
    """A variable that some code takes from outside, with the attributes that lead to `value`."""

    code: CodeType
    name: str
    value: object = None
    # Whether the value is an installed package's function, whose own reads mean little to a user.
    is_closed: bool = False

    @property
    def described(self) -> str:
        return f"it reads {called(self.name, self.value)}{self.place}"

    @property
    def place(self) -> str:
        """The first line that has the most of its names."""
        names = self.name.split(".") if self.name[:2] != "__" else [self.name]
        lines = [*_lines(self.code)]
        line, _ = max(lines, key=lambda each: sum(n.argval in names for n in each[1]))
        return bytecode.place(self.code.co_filename, line)


def called(name: str, value: object) -> str:
    kind = type(value).__name__
    kind = {"builtin_function_or_method": "function", "ndarray": "array"}.get(kind, kind)
    return f"`{name}`, a{'n' * (kind[0] in 'aeiouAEIO')} {kind}"


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(n for each in code.co_consts if type(each) is CodeType for n in _codes(each))]


def _lines(code: CodeType) -> Iterator[tuple[int, list[dis.Instruction]]]:
    every = itertools.chain(*map(dis.get_instructions, _codes(code)))
    steps = (each for each in every if each.positions and each.positions.lineno)
    for line, own in itertools.groupby(steps, lambda each: each.positions.lineno):  # type: ignore[union-attr]
        yield line or 0, [*own]


def place_of_step(code: CodeType, opname: str) -> str:
    """Name the first line that has an instruction."""
    # The start of a handler has no line, and takes that of the next instruction.
    found = (
        following.positions.lineno
        for each in _codes(code)
        for step, following in itertools.pairwise(dis.get_instructions(each))
        if step.opname == opname and following.positions and following.opname != "WITH_EXCEPT_START"
    )
    return bytecode.place(code.co_filename, next(filter(None, found), code.co_firstlineno))


def of_change(functions: Iterable[Any], holders: Iterable[object]) -> str:
    """Say which variable of these functions holds something that has changed, if one does."""
    changed = {*map(id, holders)}
    for function in functions:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        held = scope | {n: cell.cell_contents for n, cell in cells.items() if bytecode.is_set(cell)}
        for line, steps in _lines(code):
            for step in steps if any(map(bytecode.writes, steps)) else ():
                if step.opname.endswith(("_GLOBAL", "_DEREF")):
                    own = held.get(step.argval), cells.get(step.argval, scope)
                    if id(own[not step.opname.startswith("LOAD")]) in changed:
                        return f"it changes `{step.argval}`{bytecode.place(code.co_filename, line)}"
    return ""


def of_step(frame: FrameType) -> Origin:
    """Describe the step that a frame is running."""
    code = frame.f_code
    line, last, start, end = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    line, end = line or frame.f_lineno, end if last == line else None
    whole = linecache.getline(code.co_filename, line).rstrip().encode()
    parts = whole[: start or 0], whole[start:end], whole[end:] if end else b""
    before, text, after = (each.decode(errors="replace") for each in parts)
    if bound := _BINDING.fullmatch(f"{before}\0{text}\0{after}"):
        return Origin(bound[1] or bound[2], code.co_filename, line)
    is_cut = last != line or len(text) > _LONGEST_NAME
    name = text[:_LONGEST_NAME] + "..." * is_cut if text else f"the step of line {line}"
    return Origin(name, code.co_filename, line)


def variable_of(frame: FrameType, is_it: Callable[[object], bool]) -> str:
    """Name the variable of a frame, or the attribute or the key of one, that holds a value."""
    names, own = frame.f_code.co_names, frame.f_locals
    held = dict(own) | {name: frame.f_globals[name] for name in names if name in frame.f_globals}
    if type(own) is dict:
        # Up to Python 3.12 this is a snapshot, which would keep every variable's value alive.
        own.clear()
    for name, value in [*held.items()]:
        items = itertools.islice(value.items(), 256) if type(value) is dict else ()
        held |= {f"{name}[{key!r}]": each for key, each in items if type(key) in (str, int)}
        held |= {f"{name}.{key}": inspect.getattr_static(value, key, None) for key in names}
    return next((name for name, value in held.items() if is_it(value)), "")
