"""Runs recorded steps: fused, and in their own library where the tracer refuses one.

A tape is a few lines of Python, so the same text both gives the tracer its function and is the
plain way to run them.
"""

from __future__ import annotations

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from akg_compare.errors import DTypeError, TargetError, TraceError
from akg_compare.frontend.origins import Origin
from akg_compare.frontend.storage import Storage
from akg_compare.frontend.tracing import Array, UserFunction
from akg_compare.frontend.values import Composite, Traced
from akg_compare.frontend.whole import Version

_FILE = "<recorded steps>"
# The functions and dtypes that tapes name. None has any state.
CONSTANTS: dict[str, object] = {"__name__": _FILE}


class Step(NamedTuple):
    """A statement over the variables v0, v1 and so on. It binds `result`, or writes to `target`."""

    text: str
    reads: tuple[int, ...]
    result: int
    # What a report calls it. A step with no name takes no pass over memory.
    name: str
    target: int | None = None


class Pass(NamedTuple):
    """A fused tape: a function that the tracer takes whole, and its operands."""

    function: UserFunction
    operands: Sequence[Array]
    # The user's names of those, and the user's step for each line of the function's body.
    names: Sequence[str]
    steps: Sequence[Origin]


class Break(NamedTuple):
    """A step that its own library runs, and the user's line."""

    step: str
    file: str
    line: int


@dataclasses.dataclass(slots=True)
class Progress:
    """What one call of a fused function has done so far, its helpers included."""

    # The fewest elements of an array that is worth a kernel.
    least: int
    # For `explain`.
    listener: Callable[[Pass | Break], None] | None = None
    recorded: int = 0
    fused: int = 0


class _NotNewError(BaseException):
    """A result that no kernel could give, such as a view of another, which must see its writes."""


def _check_new(slots: Sequence[int], *results: object) -> None:
    storages = set[Storage]()
    for slot, each in zip(slots, results, strict=True):
        if not isinstance(each, Traced) or isinstance(each, Composite) or each._path:
            raise _NotNewError(slot)
        storage = each._storage
        if type(storage) is not Storage or storage.position is not None or storage in storages:
            raise _NotNewError(slot)
        storages.add(storage)


class _Tape:
    def __init__(self, steps: tuple[Step, ...], wanted: tuple[int, ...]) -> None:
        made = {each.result for each in steps}
        self.inputs = [*dict.fromkeys(n for each in steps for n in each.reads if n not in made)]
        self.pays = bool(wanted) and sum(bool(each.name) for each in steps) > 1
        # By the kinds of its operands, the first step that cannot be fused.
        self.breaks: dict[object, int] = {}
        # A write to an array in memory is quicker in place.
        self.write = next((n for n, each in enumerate(steps) if each.target in self.inputs), None)
        results = "".join(f"v{each}, " for each in wanted)
        lines = [f"def steps({', '.join(f'v{each}' for each in self.inputs)}):"]
        lines += (f" {each.text}" for each in steps)
        self._traced = [*lines, f" check({wanted}, {results})", f" return ({results})"]
        # As in the user's own expression, a temporary goes as soon as it has been read.
        last = {slot: at for at, each in enumerate(steps) for slot in each.reads}
        for slot in (each for each in last if each in made and each not in wanted):
            lines[last[slot] + 1] += f"; del v{slot}"
        self.plain = _defined([*lines, f" return ({results})"])

    @functools.cached_property
    def function(self) -> UserFunction:
        return _defined(self._traced)

    @functools.cached_property
    def fused(self) -> Version:
        made = Version(self.function)
        made.reads_nothing = True
        return made


CONSTANTS["check"] = _check_new
_tape = functools.lru_cache(maxsize=1024)(_Tape)


def _defined(lines: Sequence[str]) -> UserFunction:
    names: dict[str, UserFunction] = {}
    exec(compile("\n".join(lines), _FILE, "exec"), CONSTANTS, names)
    return names["steps"]


def size_of(value: Array) -> int:
    size = getattr(value, "size", 0)
    return size if type(size) is int else value.numel()


class Playing:
    """Runs steps on `values`, by slot. `places` has the user's name and line of each, if asked."""

    def __init__(
        self, values: dict[int, Array], progress: Progress, places: dict[int, Origin]
    ) -> None:
        self._values, self._progress, self._places = values, progress, places

    def run(self, steps: tuple[Step, ...], wanted: tuple[int, ...]) -> None:
        """Add the wanted slots to the values."""
        tape, progress = _tape(steps, wanted), self._progress
        operands = tuple([self._values[each] for each in tape.inputs])
        is_large = max(map(size_of, operands), default=0) >= max(progress.least, 2)
        results, at = None, tape.write
        if is_large and tape.pays and at is None:
            kinds = tuple([(getattr(n, "dtype", type(n)), getattr(n, "ndim", 0)) for n in operands])
            if (at := tape.breaks.get(kinds)) is None:
                results, at = self._fused(tape, steps, operands, kinds)
        if results is None and at is not None and len(steps) > 1:
            return self._around(steps, wanted, at)
        if results is None:
            results = tape.plain(*operands)
            for each in steps if is_large else ():
                if progress.listener and each.name:
                    progress.listener(Break(each.name, *self._places[each.result][1:]))
        self._values.update(zip(wanted, results, strict=True))

    def _fused(
        self, tape: _Tape, steps: Sequence[Step], operands: tuple[Array, ...], kinds: object
    ) -> tuple[Sequence[Array] | None, int | None]:
        """Return the results, or else the step that was refused, if one was."""
        try:
            results = tape.fused.enter(None, None, operands)
        except _NotNewError as error:
            tape.breaks[kinds] = [each.result for each in steps].index(error.args[0])
        except (TraceError, DTypeError) as error:
            frames = traceback.walk_tb(error.__traceback__)
            line = next((n for frame, n in frames if frame.f_code.co_filename == _FILE), 0)
            tape.breaks[kinds] = line - 2 if 2 <= line < len(steps) + 2 else len(steps) - 1
        except TargetError:
            raise
        except Exception:
            # Nothing has been written, and the library has its own answer to such data.
            return None, None
        else:
            self._progress.fused += 1
            if listener := self._progress.listener:
                names = [self._places[each].name for each in tape.inputs]
                places = [self._places[each.result] for each in steps]
                listener(Pass(tape.function, operands, names, places))
            return results, None
        return None, tape.breaks[kinds]

    def _around(self, steps: tuple[Step, ...], wanted: tuple[int, ...], at: int) -> None:
        for start, stop in ((0, at), (at, at + 1), (at + 1, len(steps))):
            needed = {*wanted, *(slot for each in steps[stop:] for slot in each.reads)}
            if part := steps[start:stop]:
                self.run(part, tuple(each.result for each in part if each.result in needed))
