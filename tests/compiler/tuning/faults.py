"""Builds spoilt candidates, in the tuner's own workers."""

from akg_compare.compiler.codegen import linking
from akg_compare.compiler.tuning import candidates

LAUNCH = "status = akg_own_entry(frame);"
FAULTS = {
    512: "__builtin_trap();",
    1024: "for (;;) now();",
    # Fast, since it does nothing, and so the winner unless answers are checked.
    2048: ";",
}


def spoilt_build(step, target, choices):
    """Build a candidate that crashes, hangs or gives wrong answers, by its choice of `run`."""
    fault, link = FAULTS.get(choices["run"], LAUNCH), linking.link

    def link_with_fault(machine, modules, sources, flags):
        assert LAUNCH in sources["trial.c"]
        trial = sources["trial.c"].replace(LAUNCH, fault)
        return link(machine, modules, sources | {"trial.c": trial}, flags)

    linking.link = link_with_fault
    try:
        return candidates.build(step, target, choices)
    finally:
        linking.link = link
