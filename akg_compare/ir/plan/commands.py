"""The commands that `runtime/native/launcher.c` runs, for every target and every caller.

A command gives a number, which later commands may take, as they take ints. So any size, stride or
count can be one that is known only at the call, or one that an earlier kernel found.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from enum import auto
from typing import NamedTuple, TypeAlias

from akg_compare import dtypes
from akg_compare.ir.plan.strided import View

# The bytes at the start of a workspace that are zero between launches.
ZEROED = 1 << 16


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
    WORKSPACE = auto()


class Status(enum.IntEnum):
    """How a list of commands ends. An export's header gives C these numbers."""

    OK, DIVISION_BY_ZERO, OUT_OF_MEMORY, BAD_SIZE, BAD_POINTER = range(5)
    WRONG_CPU, SCALAR_OVERFLOW, WRONG_GPU, EMPTY, NEGATIVE_BIN, TOO_MANY_BINS = range(5, 11)
    NO_ROOM, BAD_INDEX, NEGATIVE_POWER, BAD_RANGE = range(11, 15)
    NOT_CAPTURABLE, NOT_LOADED, BAD_QUANTILE, NAN_QUANTILE = range(15, 19)
    CUDA_FAILED = 1000


class Use(enum.Enum):
    """What a command does to memory. Nothing may write it after a READ, as it may after a PEEK."""

    READ, PEEK, WRITE = auto(), auto(), auto()
    # What it held is spent, so that it counts as new memory.
    RECYCLE = auto()


class Extent(NamedTuple):
    """The memory that a command touches, if `when` is not 0.

    That is `nbytes` at `address`, and again at each turn of some loops: their counts and strides.
    """

    use: Use
    address: Number
    nbytes: Number
    loops: Sequence[tuple[Number, Number]] = ()
    when: Number = 1


class Command:
    """One step. With no code, it is a number that the caller gives, or that a `Found` does."""

    __slots__ = ("code", "extents", "operands")

    def __init__(
        self, code: Code = Code.INPUT, *operands: Number, extents: Sequence[Extent] = ()
    ) -> None:
        self.code, self.operands, self.extents = code, operands, extents

    def __add__(self, other: Number) -> Number:
        return self if other == 0 else compute(Code.ADD, self, other)

    def __mul__(self, other: Number) -> Number:
        if other in (0, 1):
            return self if other else 0
        return Command(Code.MULTIPLY, self, other)

    def __floordiv__(self, other: Number) -> Number:
        return self if other == 1 else compute(Code.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Number:
        return Command(Code.FLOOR_DIVIDE, other, self)

    def __sub__(self, other: Number) -> Number:
        return self + other * -1

    def __rsub__(self, other: int) -> Number:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Number: TypeAlias = Command | int
Numbers = Sequence[Number]


class Found(NamedTuple):
    """Gives a placeholder its value. No earlier command may use it."""

    placeholder: Command
    value: Number


Listed: TypeAlias = Number | Found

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
    """Return an arithmetic command, with constants folded."""
    if code is Code.EQUAL and operands[0] is operands[1]:
        return 1
    if code in _FOLDED and not any(isinstance(each, Command) for each in operands):
        return int(_FOLDED[code](*operands))
    return Command(code, *operands)


def negation(condition: Number) -> Number:
    return compute(Code.EQUAL, condition, 0)


def implies(condition: Number, consequence: Number) -> Number:
    return compute(Code.OR, negation(condition), consequence)


def at_most(number: Number, limit: Number) -> Number:
    return compute(Code.LESS, number, limit + 1)


def require(condition: Number, status: int, value: Number = 0) -> Number:
    """End the list with `status` unless `condition` holds. Gives `value`."""
    is_sure = isinstance(condition, int) and condition
    return value if is_sure else Command(Code.REQUIRE, value, condition, status)


def as_int64(number: Number) -> Number:
    """End the list unless a kernel can take this number whole."""
    if isinstance(number, Command) and number.code is Code.INPUT:
        return number
    fits = compute(Code.AND, at_most(-(2**63), number), at_most(number, 2**63 - 1))
    return require(fits, Status.SCALAR_OVERFLOW, fits and number)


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


def workspace(size: int, when: Number) -> Number:
    """Give the address of that many bytes for one launch on a GPU, if `when` is 1.

    The first `ZEROED` are zero, and the kernel leaves them so.
    """
    return when and Command(Code.WORKSPACE, size * when)


def fill(address: Number, count: Number, dtype: str, value: float, when: Number = 1) -> Number:
    """Set `count` elements, if `when` is 1."""
    size, bits = dtypes.itemsize(dtype), dtypes.bits_of(value, dtype)
    extent = Extent(Use.WRITE, address, count * size, (), when)
    return when and Command(Code.FILL, address, count * when, size, bits, extents=[extent])


def recycle(address: Number) -> Command:
    """Say that an allocation now holds another array. It fills no element."""
    return Command(Code.FILL, address, 0, 1, 0, extents=[Extent(Use.RECYCLE, address, 0)])


def read(address: Number, dtype: str, use: Use = Use.READ) -> Command:
    """Wait for the device. Gives an element's bits, as an integer that is not negative.

    Reads with only arithmetic and `require` between them share one wait.
    """
    size = dtypes.itemsize(dtype)
    return Command(Code.READ, address, size, extents=[Extent(use, address, size)])


def launch(
    kernel: Number,
    stack: Number,
    tasks: Number,
    threads: Number,
    frame: Numbers,
    extents: Sequence[Extent] = (),
    code: Code = Code.LAUNCH,
) -> Number:
    """Run a kernel in `tasks` parts, or in as many blocks of `threads`. No tasks run nothing.

    LAUNCH_FIRST runs only the first part of a CPU kernel, on the caller's thread.
    """
    return tasks and Command(code, kernel, stack, tasks, threads, *frame, extents=extents)


def call(entry: Number, stack: Number, frame: Numbers) -> Command:
    """Run an export's entry on the host. Its status may end the list."""
    return Command(Code.CALL, entry, stack, 1, 0, *frame)
