"""All that the compiler needs for a library, and the choices that schedule its passes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from akg_compare.compiler.export.interface import Interface
from akg_compare.compiler.user_te.assembly import Assembly, Foreign
from akg_compare.compiler.user_te.parts import UserFunction
from akg_compare.errors import OptionError
from akg_compare.forks import no_fork
from akg_compare.ir.inference import Shapes
from akg_compare.ir.plan import calls
from akg_compare.ir.plan.commands import Command, Listed, Number
from akg_compare.ir.plan.launching import Buffers, Launchable, commands_for
from akg_compare.ir.plan.steps import Step
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import is_integer
from akg_compare.runtime.targets import Target

T = TypeVar("T")


class Planned(NamedTuple):
    """The numbers of the entry's frame, two steps for each pass, and what lists the commands.

    That takes a kernel for each step, and the means to build those of a user's other blocks.
    """

    frame: list[Number]
    steps: list[Step]
    commands: Callable[[list[Launchable], Callable[[Step], Launchable], Foreign], Iterable[Listed]]


class Design(NamedTuple):
    """Each pass gets a kernel for `strides`, or else for dense inputs, and one for any others."""

    program: Program | UserFunction
    interface: Interface
    target: Target
    strides: Shapes
    # For the first kernel of each pass: its tuning record's choices. The user's go before those.
    recorded: Sequence[dict[str, int]] = ()
    asked: dict[str, int] | None = None

    def planned(self) -> Planned:
        """Return the plan of the whole program, in terms of the entry's frame."""
        own, program, on_gpu = self.interface, self.program, self.target.kind == "cuda"
        ports = ((n, ()) if isinstance(n, str) else (n.dtype, n.shape) for n in own.inputs)
        given = [View(dtype, shape, tuple(Command() for _ in shape)) for dtype, shape in ports]
        sizes = {name: Command() for name in own.size_names}
        outputs = range(len(given), len(given) + len(own.outputs))
        addresses: dict[int, Number] = {array: Command() for array in (*own.arrays, *outputs)}
        scalars = [Command() for _ in own.scalar_terms]
        strides = (stride for view in given for stride in view.strides)
        frame = [*addresses.values(), *scalars, *sizes.values(), *strides]
        memory = Buffers(addresses, {outputs[at]: addresses.pop(outputs[at]) for at in own.found})
        if isinstance(program, UserFunction):
            sizes |= zip(program.samples, scalars, strict=True)
            assembly = Assembly(program, given, sizes, memory, on_gpu)
            return Planned(frame, assembly.steps, assembly.commands)
        plan = calls.plan(program, given, on_gpu=on_gpu, symbols=sizes, likely=self.strides)
        used = sorted({position for work in plan.split.passes for position in work.scalars})
        taken = dict(zip(used, scalars, strict=True))
        return Planned(
            frame, plan.steps, lambda own, *_: commands_for(plan, own, memory, taken, on_gpu)
        )

    @property
    def first_steps(self) -> list[Step]:
        return self.planned().steps[::2]

    def choices(self, offered: Sequence[Mapping[str, Sequence[int]]]) -> list[dict[str, int]]:
        """Return each pass's choices, given the values that its schedule offers."""
        valid, chosen = numbered(offered), [dict(each) for each in self.recorded]
        # A bare name goes first, so that a numbered one wins.
        for key, value in sorted((self.asked or {}).items()):
            passes = [
                (own, name, values)
                for number, (own, names) in enumerate(zip(chosen, offered, strict=True), 1)
                for name, values in names.items()
                if key in (name, f"{name} {number}")
            ]
            if not passes:
                fix = f"use {', '.join(valid)}" if valid else "TVM schedules all of this function"
                raise OptionError(f"schedule has no choice {key!r}; {fix}")
            for own, name, values in passes:
                if value not in values:
                    listed = ", ".join(map(str, values))
                    cause = f"schedule gives {key} the value {value}"
                    raise OptionError(f"{cause}; use one of {listed}")
                own[name] = value
        return chosen


def is_tvms(function: object) -> bool:
    """Say whether this is an object of TVM's, or a list that has one."""
    parts = function if isinstance(function, list | tuple) else [function]
    return any(type(each).__module__.partition(".")[0] == "tvm" for each in parts)


def read(
    function: object, specs: Sequence[object], options: Mapping[str, object], is_cuda: bool = False
) -> UserFunction:
    """Return a user's TE as plain data. They have imported TVM, so that is done here."""
    for name in options:
        raise OptionError(f"a TE function takes no option such as {name}; fix it in the function")
    with no_fork:
        from akg_compare.compiler.user_te import reading
    return reading.read(function, specs, is_cuda)


def numbered(passes: Sequence[Mapping[str, T]]) -> dict[str, T]:
    """Return the choices of all passes in one dict. With several, each name ends in its number."""
    if len(passes) == 1:
        return dict(passes[0])
    return {f"{name} {n}": v for n, each in enumerate(passes, 1) for name, v in each.items()}


def checked(schedule: object) -> dict[str, int]:
    """Return a user's choices as plain data."""
    if not (isinstance(schedule, Mapping) and all(isinstance(name, str) for name in schedule)):
        raise OptionError(f"schedule is {schedule!r}; give a dict, such as {{'lanes': 16}}")
    # The compiler lists the valid values in place of any other.
    return {name: int(v) if is_integer(v) else repr(v) for name, v in schedule.items()}  # type: ignore[misc]
