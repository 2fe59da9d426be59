"""Finds the loaded kernel for a step: in memory, on disk, or from the compiler."""

import functools

from akg_compare.plan.launching import Kernel, Launch
from akg_compare.plan.steps import Signature, Step
from akg_compare.runtime import cache, driver, processors, records
from akg_compare.runtime.loading import Library
from akg_compare.runtime.targets import Target

KERNELS_IN_MEMORY = 512


def find(step: Step, target: Target) -> tuple[Kernel, object]:
    """Return a step's kernel, scheduled by its tuning record if any, and what keeps it loaded."""
    choices = records.choices_for(step.signature, target, step.elements)
    return _loaded(step.signature, processors.fitted(target), tuple(sorted(choices.items())))


@functools.lru_cache(maxsize=KERNELS_IN_MEMORY)
def _loaded(
    signature: Signature, target: Target, choices: tuple[tuple[str, int], ...]
) -> tuple[Kernel, object]:
    image, launch = cache.built("akg_compare.codegen.building:build", signature, target, choices)
    code = (driver.Module if target.kind == "cuda" else Library)(image)
    return Kernel(code.address("kernel"), Launch(*launch)), code
