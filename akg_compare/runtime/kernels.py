"""Finds the loaded kernel for a step: in memory, on disk, or from the compiler."""

import functools

from akg_compare.ir.plan.launching import Launch, Launchable
from akg_compare.ir.plan.steps import Signature, Step
from akg_compare.runtime import cache, driver, processors, records
from akg_compare.runtime.loading import Library
from akg_compare.runtime.targets import Target

KERNELS_IN_MEMORY = 512


def find(step: Step, target: Target, is_capturing: bool = False) -> tuple[Launchable, object]:
    """Return a step's kernel, scheduled by its tuning record if any, and what keeps it loaded."""
    choices = tuple(sorted(records.choices_for(step.signature, target, step.elements).items()))
    code, launch = _loaded(step.signature, processors.fitted(target), choices)
    if isinstance(code, Library):
        return Launchable(code.address("kernel"), launch), code
    return Launchable(driver.kernel_in(code, is_capturing), launch), None


@functools.lru_cache(maxsize=KERNELS_IN_MEMORY)
def _loaded(
    signature: Signature, target: Target, choices: tuple[tuple[str, int], ...]
) -> tuple[Library | bytes, Launch]:
    """A GPU's image is left for the driver to load."""
    build, is_cuda = "akg_compare.compiler.building:build", target.kind == "cuda"
    image, launch = cache.built(build, signature, target, choices, is_cuda=is_cuda)
    return image if is_cuda else Library(image), Launch(*launch)
