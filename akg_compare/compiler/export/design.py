"""All that the compiler needs for a library, and the choices that schedule its passes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from akg_compare.compiler.export.interface import Interface
from akg_compare.errors import OptionError
from akg_compare.ir.inference import Shapes
from akg_compare.ir.plan import calls
from akg_compare.ir.plan.commands import Command, Number
from akg_compare.ir.plan.launching import Buffers
from akg_compare.ir.plan.steps import Plan, Step
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import is_integer
from akg_compare.runtime.targets import Target

T = TypeVar("T")


class EntryFrame(NamedTuple):
    """The entry's numbers in order, and which of them are arrays and SCALAR terms."""

    numbers: list[Number]
    memory: Buffers
    scalars: dict[int, Number]


class Design(NamedTuple):
    """Each pass gets a kernel for `strides`, or else for dense inputs, and one for any others."""

    program: Program
    interface: Interface
    target: Target
    strides: Shapes
    # For the first kernel of each pass: its tuning record's choices. The user's go before those.
    recorded: Sequence[dict[str, int]] = ()
    asked: dict[str, int] | None = None

    def planned(self) -> tuple[EntryFrame, Plan]:
        """Return the entry's frame, and the plan of the whole program in terms of it."""
        own, on_gpu = self.interface, self.target.kind == "cuda"
        ports = ((n, ()) if isinstance(n, str) else (n.dtype, n.shape) for n in own.inputs)
        given = [View(dtype, shape, tuple(Command() for _ in shape)) for dtype, shape in ports]
        sizes = {name: Command() for name in own.size_names}
        plan = calls.plan(self.program, given, on_gpu=on_gpu, symbols=sizes, likely=self.strides)
        outputs = plan.split.results
        addresses: dict[int, Number] = {array: Command() for array in (*own.arrays, *outputs)}
        used = sorted({position for work in plan.split.passes for position in work.scalars})
        scalars: dict[int, Number] = {position: Command() for position in used}
        strides = (stride for view in given for stride in view.strides)
        numbers = [*addresses.values(), *scalars.values(), *sizes.values(), *strides]
        makers = {outputs[at]: addresses.pop(outputs[at]) for at in own.found}
        return EntryFrame(numbers, Buffers(addresses, makers), scalars), plan

    @property
    def first_steps(self) -> list[Step]:
        return self.planned()[1].steps[::2]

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
                raise OptionError(f"schedule has no choice {key!r}; use {', '.join(valid)}")
            for own, name, values in passes:
                if value not in values:
                    listed = ", ".join(map(str, values))
                    cause = f"schedule gives {key} the value {value}"
                    raise OptionError(f"{cause}; use one of {listed}")
                own[name] = value
        return chosen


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
