"""From a kernel's signature to machine code."""

from collections.abc import Iterable

from akg_compare.compiler import pipeline
from akg_compare.compiler.codegen import linking, nvrtc
from akg_compare.ir.plan.steps import Signature
from akg_compare.runtime.cache import Binary
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices


def generate(signature: Signature, target: Target, choices: dict[str, int]) -> pipeline.Generated:
    """Return a kernel's code, short of linking it."""
    return pipeline.generate(signature, pipeline.Options(target, Choices(choices, target)))


def build(signature: Signature, target: Target, choices: Iterable[tuple[str, int]]) -> Binary:
    """Return a kernel that is ready to load, and how to launch it."""
    module, launch = generate(signature, target, dict(choices))
    if target.kind == "cuda":
        return nvrtc.compile_source(nvrtc.source_of(module), target.name).cubin, launch
    return linking.link(target.machine, [module], {}, []), launch
