"""The commands that `runtime/native/launcher.c` runs, for every target and every caller.

A command gives a number, which later commands may take, as they take ints. So any size, stride or
count can be one that is known only at the call, or one that an earlier kernel found.
"""

from __future__ import annotations

import array
import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from enum import auto
from typing import TypeAlias

from akg_compare import dtypes
from akg_compare.plan.views import View


class Code(enum.IntEnum):
    """In the order of `launcher.c`. Integers have 128 bits, and a float is held as its bits."""

    INPUT = 0
    ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE = auto(), auto(), auto(), auto()
    MINIMUM, MAXIMUM, AND, OR, XOR = auto(), auto(), auto(), auto(), auto()
    LESS, EQUAL, SELECT, TRUE_DIVIDE, TO_REAL = auto(), auto(), auto(), auto(), auto()
    ADD_REAL, SUBTRACT_REAL, MULTIPLY_REAL, DIVIDE_REAL = auto(), auto(), auto(), auto()
    FLOOR_DIVIDE_REAL, REMAINDER_REAL, LESS_REAL, EQUAL_REAL = auto(), auto(), auto(), auto()
    HYPOT, CEIL, ORDER, POWER_REAL = auto(), auto(), auto(), auto()
    REQUIRE, ALLOCATE, ASK, SCRATCH, CALLER = auto(), auto(), auto(), auto(), auto()
    FILL, READ = auto(), auto()
    LAUNCH, LAUNCH_FIRST, CALL = auto(), auto(), auto()


class Status(enum.IntEnum):
    """How a list of commands ends. An export's header gives C these numbers."""

    OK, DIVISION_BY_ZERO, OUT_OF_MEMORY, BAD_SIZE, BAD_POINTER = range(5)
    WRONG_CPU, SCALAR_OVERFLOW, WRONG_GPU, EMPTY, NEGATIVE_BIN, TOO_MANY_BINS = range(5, 11)
    NO_ROOM, BAD_INDEX, NEGATIVE_POWER, BAD_RANGE = range(11, 15)
    NOT_CAPTURABLE, NOT_LOADED = range(15, 17)
    CUDA_FAILED = 1000


class Command:
    """One step. With no code, it is a number that the caller gives."""

    __slots__ = ("code", "operands")

    def __init__(self, code: Code = Code.INPUT, *operands: Number) -> None:
        self.code, self.operands = code, operands

    def become(self, other: Command) -> Command:
        """Turn a stand-in, which later commands take already, into the step that gives it."""
        self.code, self.operands = other.code, other.operands
        return self

    def __add__(self, other: Number) -> Number:
        return self if other == 0 else compute(Code.ADD, self, other)

    def __mul__(self, other: Number) -> Number:
        if other in (0, 1):
            return self if other else 0
        return Command(Code.MULTIPLY, self, other)

    def __floordiv__(self, other: Number) -> Number:
        return self if other == 1 else compute(Code.FLOOR_DIVIDE, self, other)

    __radd__, __rmul__ = __add__, __mul__


Number: TypeAlias = Command | int
Numbers = Sequence[Number]

_FOLDED: dict[Code, Callable[..., int]] = {
    Code.FLOOR_DIVIDE: operator.floordiv,
    Code.MINIMUM: min,
    Code.MAXIMUM: max,
    Code.AND: operator.and_,
    Code.OR: operator.or_,
    Code.LESS: operator.lt,
    Code.EQUAL: operator.eq,
    Code.SELECT: lambda condition, chosen, other: chosen if condition else other,
}


def compute(code: Code, *operands: Number) -> Number:
    """Return a step of arithmetic, or its value if that is plain already."""
    if code is Code.EQUAL and operands[0] is operands[1]:
        return 1
    if code in _FOLDED and not any(isinstance(each, Command) for each in operands):
        return int(_FOLDED[code](*operands))
    return Command(code, *operands)


def negation(condition: Number) -> Number:
    return compute(Code.EQUAL, condition, 0)


def at_most(number: Number, limit: Number) -> Number:
    return compute(Code.LESS, number, limit + 1)


def require(condition: Number, status: Status, value: Number = 0) -> Number:
    """End the list with `status` unless `condition` holds. Gives `value`."""
    is_sure = isinstance(condition, int) and condition
    return value if is_sure else Command(Code.REQUIRE, value, condition, status)


def allocate(number: int, view: View, maker: Number | None = None) -> Command:
    """Have the caller, or the `maker` that it was given, make its array of this number."""
    request = view.nbytes, number, *view.shape, *view.byte_strides
    return Command(Code.ALLOCATE, *request) if maker is None else Command(Code.ASK, *request, maker)


def caller() -> Command:
    """Give the address by which another list asks this one's caller for arrays."""
    return Command(Code.CALLER)


def scratch(size: Number) -> Number:
    """Give the address of that many bytes, which last until the list ends."""
    return size and Command(Code.SCRATCH, size)


def fill(address: Number, count: Number, dtype: str, value: float) -> Number:
    """Set `count` elements."""
    bits = dtypes.bits_of(value, dtype)
    return count and Command(Code.FILL, address, count, dtypes.itemsize(dtype), bits)


def read(address: Number, dtype: str) -> Command:
    """Wait for the device. Gives an element's bits, as an integer that is not negative."""
    return Command(Code.READ, address, dtypes.itemsize(dtype))


def launch(kernel: Number, stack: Number, tasks: Number, threads: Number, frame: Numbers) -> Number:
    """Run a kernel in `tasks` parts, or in as many blocks of `threads`. No tasks run nothing."""
    return tasks and Command(Code.LAUNCH, kernel, stack, tasks, threads, *frame)


def launch_first(kernel: Number, stack: Number, tasks: Number, frame: Numbers) -> Number:
    """Run only the first part of a CPU kernel, on the caller's thread."""
    return tasks and Command(Code.LAUNCH_FIRST, kernel, stack, tasks, 0, *frame)


def call(entry: Number, stack: Number, frame: Numbers) -> Command:
    """Run an export's entry on the host. Its status may end the list."""
    return Command(Code.CALL, entry, stack, 1, 0, *frame)


def encode(inputs: Numbers, steps: Iterable[Number], scalars: Numbers = ()) -> bytes:
    """Return a list for the launcher. Whatever a step takes is run just before its first use.

    `scalars` are worked out first, unless the caller gives them too, after the inputs.
    """
    registers: dict[Number, int] = {each: place for place, each in enumerate(inputs)}
    first = [0] * (len(inputs) + len(scalars))
    code: list[int] = []
    known: dict[object, int] = {}

    def place_of(number: Number, taken: list[int]) -> int:
        if isinstance(number, Command):
            # Equal arithmetic is done once.
            key = (number.code, *taken) if number.code <= Code.REQUIRE else number
            if known.setdefault(key, len(first)) < len(first):
                return known[key]
            code.extend((number.code, len(first), len(taken), *taken))
        first.append(number if isinstance(number, int) else 0)
        return len(first) - 1

    def register_of(root: Number) -> int:
        pending = [root]
        while pending:
            number = pending[-1]
            operands = () if number in registers else getattr(number, "operands", ())
            if waiting := [each for each in operands if each not in registers]:
                pending += reversed(waiting)
            elif pending.pop() not in registers:
                registers[number] = place_of(number, [registers[each] for each in operands])
        return registers[root]

    for place, scalar in enumerate(scalars, len(inputs)):
        code.extend((Code.OR, place, 2, *[register_of(scalar)] * 2))
    registers.update((scalar, place) for place, scalar in enumerate(scalars, len(inputs)))
    body = len(code)
    known.clear()
    for step in steps:
        register_of(step)
    frame = max((len(each.operands) for each in registers if isinstance(each, Command)), default=0)
    header = array.array("q", (len(first), frame, len(inputs), len(scalars), body, len(code)))
    values = (value.to_bytes(16, "little", signed=True) for value in first)
    return b"".join((header, *values, array.array("q", code)))
