"""Where a schedule gets its numbers: the default, a record, the user, or the tuner."""

from collections.abc import Callable, Mapping, Sequence

from tvm.s_tir import Schedule

from akg_compare.ir.plan.launching import Launch
from akg_compare.runtime import processors
from akg_compare.runtime.targets import Target
from akg_compare.te.inlined.definition import Definition


class Choices:
    """Answers with the stored value of a choice if the schedule still offers it.

    A schedule asks for the same choices whatever the answers, so that a search can change any one.
    """

    def __init__(self, stored: dict[str, int], target: Target) -> None:
        self._stored = stored
        # What the schedule derives its defaults from.
        self.machine = dict(target.defaults) or processors.built_in(target)
        self.taken: dict[str, int] = {}
        self.offered: dict[str, list[int]] = {}
        self._fixed: Mapping[str, int | None] = {}

    def fix(self, choices: Mapping[str, int | None]) -> None:
        """Stop offering these, which would change an answer. None keeps the schedule's default."""
        self._fixed = {**self._fixed, **choices}

    def __call__(self, name: str, default: int, offered: Sequence[int]) -> int:
        if name in self._fixed:
            return default if (fixed := self._fixed[name]) is None else fixed
        self.offered[name] = sorted({default, *offered})
        is_stored = self._stored.get(name) in self.offered[name]
        self.taken[name] = self._stored[name] if is_stored else default
        return self.taken[name]


# Schedules one kind of loop, and says how to launch the kernel.
ScheduleRule = Callable[[Schedule, Definition, Choices], Launch]
