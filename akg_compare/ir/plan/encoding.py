"""Writes a list of commands for the launcher, or refuses one that is not sound.

A sound list takes no number before the step that gives it, reads each array that it allocates after
the last write to it, and stays inside those arrays.
"""

import array
from collections.abc import Iterable, Iterator

from akg_compare.errors import Error
from akg_compare.ir.plan import commands
from akg_compare.ir.plan.bounds import Bounds
from akg_compare.ir.plan.commands import Code, Command, Found, Listed, Number, Numbers, Status, Use


class UnsoundError(Error):
    """A fault of the planner's, caught before it can do harm."""

    def __str__(self) -> str:
        fix = "this is a bug in akg-compare, so report it, and split the function meanwhile"
        return f"the plan of this call {self.args[0]}; {fix}"


def encode(inputs: Numbers, steps: Iterable[Listed], scalars: Numbers = ()) -> bytes:
    """Return a list for the launcher. Whatever a step takes is run just before its first use.

    `scalars` are worked out first, unless the caller gives them too, after the inputs.
    """
    registers: dict[Number, int] = {each: place for place, each in enumerate(inputs)}
    first = [0] * (len(inputs) + len(scalars))
    code: list[int] = []
    known: dict[object, int] = {}
    memory = _MemoryChecker()

    def place_of(number: Number, taken: list[int]) -> int:
        if isinstance(number, Command):
            if number.code is Code.INPUT:
                raise UnsoundError("takes a number before the step that gives it")
            for check in memory.checks(number):
                register_of(check)
            # Equal arithmetic is done once.
            key = (number.code, *taken) if number.code <= Code.REQUIRE else number
            if known.setdefault(key, len(first)) < len(first):
                return known[key]
            if number.code is not Code.FILL or number.operands[1] != 0:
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
        if not isinstance(step, Found):
            register_of(step)
        elif step.placeholder in registers:
            raise UnsoundError("gives a number twice")
        else:
            registers[step.placeholder] = register_of(step.value)
    frame = max((len(each.operands) for each in registers if isinstance(each, Command)), default=0)
    header = array.array("q", (len(first), frame, len(inputs), len(scalars), body, len(code)))
    values = (value.to_bytes(16, "little", signed=True) for value in first)
    return b"".join((header, *values, array.array("q", code)))


class _MemoryChecker:
    """Follows what a list does to the memory that it allocates. The caller answers for the rest."""

    def __init__(self) -> None:
        self._bounds = Bounds()
        self._written, self._read = set[Command](), set[Command]()

    def checks(self, command: Command) -> Iterator[Number]:
        """Note a command's turn, and yield what only the call can check of its extents."""
        if not Code.FILL <= command.code <= Code.LAUNCH_FIRST:
            return
        stated = {each.address for each in command.extents}
        if any(each not in stated and self._bounds.blocks(each) for each in command.operands):
            raise UnsoundError("hands a kernel an array, and does not say what it does to it")
        for extent in command.extents:
            if not (blocks := self._bounds.blocks(extent.address)):
                continue
            if extent.use is Use.RECYCLE:
                self._written, self._read = self._written - {*blocks}, self._read - {*blocks}
                continue
            if extent.use is Use.WRITE and blocks[0] in self._read:
                raise UnsoundError("reads an array before the last write to it")
            if extent.use is not Use.WRITE and blocks[0] not in self._written:
                raise UnsoundError("reads an array that no earlier step wrote")
            if extent.use is not Use.PEEK:
                (self._read if extent.use is Use.READ else self._written).add(blocks[0])
            for fits in self._bounds.doubts(extent, blocks):
                if fits == 0 and extent.when == 1:
                    raise UnsoundError("goes past the end of an array")
                yield commands.require(commands.implies(extent.when, fits), Status.BAD_SIZE)
