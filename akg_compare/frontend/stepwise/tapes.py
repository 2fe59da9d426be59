"""Holds recorded steps, and runs them: fused, or in their own library if the tracer refuses.

A step is a line of Python, so the same text both gives the tracer its function and is the plain way
to run it.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
import traceback
import weakref
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from akg_compare.errors import DTypeError, TargetError, TraceError
from akg_compare.frontend import origins
from akg_compare.frontend.libraries.like_numpy import traps
from akg_compare.frontend.spellings.sorting import Sorted
from akg_compare.frontend.stepwise import costs
from akg_compare.frontend.stepwise.recordable import (
    NUMBERS,
    QUANTILES,
    RANKING,
    SORTS,
    Step,
    is_option,
    library_of,
    size_of,
)
from akg_compare.frontend.storage import Storage
from akg_compare.frontend.tracing import Array, UserFunction
from akg_compare.frontend.values import Composite, Traced
from akg_compare.frontend.whole import Version

_FILE = "<recorded steps>"
# An axis, a flag or an exponent. Any other number may change at each call, and must not recompile.
_WRITTEN_OUT = {-4, -3, -2, -1, 0, 0.5, 1, 2, 3, 4}


class Pass(NamedTuple):
    """A fused tape: a function that the tracer takes whole, and its operands."""

    function: UserFunction
    operands: Sequence[Array]
    # The user's names of those, and the user's step for each line of the function's body.
    names: Sequence[str]
    steps: Sequence[origins.Origin]


class Break(NamedTuple):
    """A step that its own library runs, and the user's line."""

    step: str
    file: str
    line: int


@dataclasses.dataclass(slots=True)
class Progress(costs.Ledger):
    """The state of one call of a fused function, its helpers included."""

    # For `explain`.
    listener: Callable[[Pass | Break], None] | None = None
    # What to call in place of a fused function, so that its passes are told too.
    follow: Callable[[object], UserFunction | None] | None = None
    # By block, how often it has been recorded since it last fused anything.
    tries: dict[int, int] = dataclasses.field(default_factory=dict)


class Lazy:
    """The result of a recorded step. It has its `value`, and no slot, once the tape has run."""

    __slots__ = ("__weakref__", "is_new", "is_sorted", "library", "slot", "value")

    def __init__(self, slot: int, library: str, is_new: bool) -> None:
        self.slot: int | None = slot
        self.library, self.is_new = library, is_new
        self.value: Array = None
        # Whether it is what a sort gives, or a part of that.
        self.is_sorted = False

    def __call__(self) -> Lazy:
        """It also stands for the call that gives it."""
        return self


def known(value: Array) -> Array:
    return value.value if type(value) is Lazy and value.slot is None else value


class _NotNewError(BaseException):
    """A result that no kernel could give, such as a view of another, which must see its writes."""


def _check_new(slots: Sequence[int], *results: object) -> None:
    storages = set[Storage]()
    for slot, each in zip(slots, results, strict=True):
        if not isinstance(each, Traced) or isinstance(each, Composite):
            raise _NotNewError(slot)
        storage = each._storage
        is_whole = type(storage) is Sorted or (type(storage) is Storage and not each._path)
        if not is_whole or storage.position is not None or storage in storages:
            raise _NotNewError(slot)
        # A kernel gives a scalar in place of NumPy's array of no axes.
        if not (each._node.rank or storage.is_scalar or each._library == "torch"):
            raise _NotNewError(slot)
        storages.add(storage)


# The functions, dtypes and strings that tapes name. None has any state.
_CONSTANTS: dict[str, object] = {"__name__": _FILE, "check": _check_new}
_NAMES: dict[object, str] = {}


def constant(value: object) -> str:
    """Return a value's name in the text of any tape. So none of the user's text is ever in one."""
    name = _NAMES.setdefault((type(value), value), f"c{id(value)}")
    _CONSTANTS.setdefault(name, value)
    return name


class _Stretch:
    """Some steps, as one function for the tracer. Equal steps share it."""

    def __init__(self, steps: tuple[Step, ...], wanted: tuple[int, ...]) -> None:
        made = {each.result for each in steps}
        self.steps, self.wanted = steps, wanted
        self.inputs = [*dict.fromkeys(n for each in steps for n in each.reads if n not in made)]
        names = [each.name.rpartition(".")[2] for each in steps if each.name]
        self.pays = bool(wanted) and (len(names) > 1 or not RANKING.isdisjoint(names))
        # A write to an array in memory is quicker in place.
        self.write = next((n for n, each in enumerate(steps) if each.target in self.inputs), None)
        # By the kinds of its operands, the first step that cannot be fused.
        self.breaks: dict[object, int] = {}

    @functools.cached_property
    def fused(self) -> Version:
        results = "".join(f"v{each}, " for each in self.wanted)
        lines = [f"def steps({', '.join(f'v{each}' for each in self.inputs)}):"]
        lines += (each.text for each in self.steps)
        lines += f"check({self.wanted}, {results})", f"return ({results})"
        names: dict[str, UserFunction] = {}
        exec(compile("\n ".join(lines), _FILE, "exec"), _CONSTANTS, names)
        made = Version(names["steps"])
        made.reads_nothing = True
        return made

    def refused(self, error: BaseException) -> int:
        """Return the place of the step that the tracer has refused."""
        if isinstance(error, _NotNewError):
            return [each.result for each in self.steps].index(error.args[0])
        frames = traceback.walk_tb(error.__traceback__)
        line = next((n for frame, n in frames if frame.f_code.co_filename == _FILE), 0)
        return line - 2 if 0 <= line - 2 < len(self.steps) else len(self.steps) - 1


_stretch = functools.lru_cache(maxsize=1024)(_Stretch)


@functools.lru_cache(maxsize=4096)
def _plain(text: str, spent: tuple[int, ...], file: str, line: int, function: str) -> CodeType:
    """Compile a step as the user's own line, for warnings and tracebacks to name."""
    for slot in spent:
        # NumPy writes over a temporary that nothing else holds.
        text = re.sub(rf"\bv{slot}\b", f"values.pop({slot})", text)
    text = re.sub(r"\bc\d+", r"constants['\g<0>']", re.sub(r"\bv(\d+)", r"values[\1]", text))
    tree = ast.parse(text)
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    return compile(tree, file, "exec").replace(co_name=function, co_qualname=function)


class Tape:
    """The steps that one frame has recorded. Each operand and each result has a slot."""

    def __init__(self, progress: Progress) -> None:
        self.steps: list[Step] = []
        # How many large arrays have been made in their own library since its first step.
        self.waits = 0
        self._progress = progress
        self._values: dict[int, Array] = {}
        self._lazies: list[weakref.ref[Lazy]] = []
        self._lines: dict[int, int] = {}
        # For `explain`.
        self._places: dict[int, origins.Origin] = {}
        # Results, such as a tuple or an array in another order, that only their library takes.
        self._odd = set[int]()

    def add(
        self, frame: FrameType, form: str, operands: Sequence[Array], count: int, name: str,
        library: str, is_new: bool = True, target: int | None = None,
    ) -> Lazy:  # fmt: skip
        """Record `form`, with fields for the operands and `result`. The first `count` are data."""
        reads: list[int] = []
        texts = [self._text(each, at >= count, reads) for at, each in enumerate(operands)]
        lazy = Lazy(result := len(self._values) + len(self.steps), library, is_new)
        is_part = not name and getattr(operands[0], "is_sorted", False)
        # torch's `median` may give a pair, as its `sort` does.
        sorts = RANKING if library == "torch" else SORTS
        lazy.is_sorted = is_part or name.rpartition(".")[2] in sorts
        text = f"v{result} = {form.format(*texts, result=f'v{result}')}"
        self.steps.append(Step(text, (*reads,), result, name, target))
        self._lazies.append(weakref.ref(lazy))
        self._lines[result] = frame.f_lineno
        self._progress.recorded += 1
        if self._progress.listener:
            self._note(frame, result, reads)
        return lazy

    def _text(self, value: Array, may_be_option: bool, reads: list[int]) -> str:
        """Return how a step names an operand, and add the slots that it reads."""
        kind = type(value)
        if kind is Lazy:
            reads.append(value.slot)
            return f"v{value.slot}"
        if kind in (tuple, slice):
            items = value if kind is tuple else (value.start, value.stop, value.step)
            text = f"({''.join(f'{self._text(each, True, reads)}, ' for each in items)})"
            return text if kind is tuple else constant(slice) + text
        if may_be_option and kind in (bool, int, float) and value in _WRITTEN_OUT:
            return f"({value!r})"
        if not (kind is np.ndarray or kind in NUMBERS) and is_option(value):
            return constant(value)
        reads.append(self._slot(value))
        return f"v{reads[-1]}"

    def _slot(self, value: Array) -> int:
        # Equal numbers must not share a slot, or the text would rest on their values.
        for slot, held in () if type(value) in NUMBERS else self._values.items():
            if held is value:
                return slot
        self._values[slot := len(self._values) + len(self.steps)] = value
        return slot

    def _note(self, frame: FrameType, result: int, reads: Sequence[int]) -> None:
        step = self._places[result] = origins.of_step(frame)
        for slot in (each for each in reads if each not in self._places):
            name = origins.variable_of(frame, lambda n, at=slot: known(n) is self._values[at])  # type: ignore[misc]
            self._places[slot] = step._replace(name=name or f"an operand of {step.name}")

    def run(self, frame: FrameType) -> None:
        """Give a value to each lazy one that is still held. Any other goes once it is read."""
        held = {lazy.slot: lazy for each in self._lazies if (lazy := each())}
        last = {slot: each.result for each in self.steps for slot in each.reads}
        pending = [(*self.steps,)]
        while pending:
            steps = pending.pop()
            kept = {*held, *(slot for slot, at in last.items() if at > steps[-1].result)}
            if len(steps) == 1:
                is_slow = steps[0].name.rpartition(".")[2] in QUANTILES
                if not is_slow or self._fuse(steps, kept):
                    self._run_plainly(steps[0], kept, frame)
            elif parts := self._fuse(steps, kept):
                pending += filter(None, reversed(parts))
                continue
            for slot in self._values.keys() - kept:
                del self._values[slot]
        for lazy in held.values():
            lazy.value, lazy.slot = self._values[lazy.slot], None  # type: ignore[index]

    def _is_large(self, slots: Sequence[int]) -> bool:
        return any(size_of(self._values[n]) >= max(self._progress.least, 2) for n in slots)

    def _run_plainly(self, step: Step, kept: Collection[int | None], frame: FrameType) -> None:
        line, code = self._lines[step.result], frame.f_code
        if self._progress.listener and step.name and self._is_large(step.reads):
            self._progress.listener(Break(step.name, *self._places[step.result][1:]))
        spent = tuple([n for n in step.reads if n not in kept and step.reads.count(n) == 1])
        names = {"values": self._values, "constants": _CONSTANTS}
        exec(_plain(step.text, spent, code.co_filename, line, code.co_name), frame.f_globals, names)
        if type(made := self._values[step.result]) not in NUMBERS and not library_of(made):
            self._odd.add(step.result)

    def _fuse(
        self, steps: tuple[Step, ...], kept: Collection[int | None]
    ) -> list[tuple[Step, ...]]:
        """Run steps as one fused call, or else return the parts to run in their place."""
        own = _stretch(steps, tuple([each.result for each in steps if each.result in kept]))
        if not (own.pays and self._is_large(own.inputs)):
            return [(each,) for each in steps]
        operands, trapped = tuple([self._values[each] for each in own.inputs]), traps()
        kinds = trapped, *[(getattr(n, "dtype", type(n)), getattr(n, "ndim", 0)) for n in operands]
        at = own.breaks.get(kinds, own.write)
        if not self._odd.isdisjoint(own.inputs):
            at = next(n for n, each in enumerate(steps) if self._odd.intersection(each.reads))
        if at is None:
            gain = costs.gain_of(steps, dict(zip(own.inputs, operands, strict=True)), own.wanted)
            if not self._progress.admits(gain):
                return [(each,) for each in steps]
            # No plan that C finds was made for an error state that raises.
            enter = own.fused.sort_arguments if trapped else own.fused.enter
            try:
                self._values.update(zip(own.wanted, enter(None, None, operands), strict=True))
            except (_NotNewError, TraceError, DTypeError) as error:
                at = own.breaks[kinds] = own.refused(error)
            except TargetError:
                raise
            except Exception:
                # Nothing has been written, and the library has its own answer to such data.
                return [(each,) for each in steps]
        if at is not None:
            return [steps[:at], steps[at : at + 1], steps[at + 1 :]]
        self._progress.add(gain)
        if listener := self._progress.listener:
            names = [self._places[each].name for each in own.inputs]
            places = [self._places[each.result] for each in steps]
            listener(Pass(own.fused.function, operands, names, places))
        return []
