"""Finds the loaded kernel for a step: in memory, on disk, or from the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from akg_compare.plan.steps import Signature, Step
from akg_compare.runtime import cache, records
from akg_compare.runtime.targets import Target

KERNELS_IN_MEMORY = 512

# The compiler is in a higher layer, so whoever launches passes it down.
Build = Callable[[Signature, Target, dict[str, int]], cache.Binary]


class Kernel(NamedTuple):
    """A loaded image, and its schedule's notes."""

    code: Any
    notes: dict[str, Any]


class Source(NamedTuple):
    """Where one target's kernels come from. `load` makes an image callable."""

    target: Target
    build: Build
    load: Callable[[bytes], Any]

    def kernel(self, step: Step, choices: dict[str, int] | None = None) -> Kernel:
        """Return a step's kernel, scheduled by `choices`, or else by its tuning record if any."""
        if choices is None:
            choices = records.choices_for(step.signature, self.target, step.elements)
        return _kernel(self, step.signature, tuple(sorted(choices.items())))


@functools.lru_cache(maxsize=KERNELS_IN_MEMORY)
def _kernel(source: Source, signature: Signature, choices: tuple[tuple[str, int], ...]) -> Kernel:
    binary = cache.fetch(
        [signature, source.target, choices],
        lambda: source.build(signature, source.target, dict(choices)),
    )
    return Kernel(source.load(binary.image), binary.notes)
