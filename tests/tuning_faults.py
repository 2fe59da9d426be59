"""Builders that spoil some candidates. The builder's workers import them from here."""

import itertools

from akg_compare.export import library as libraries
from akg_compare.tuning import candidates

sound_build = candidates.build
LAUNCH = "return akg_run(kernel,"
FAULTS = {
    512: "__builtin_trap();",
    1024: "for (;;) now();",
    # Fast, since it does nothing, and so the winner unless answers are checked.
    2048: "return 0;",
}


def spoilt_build(signature, target, module, *rest):
    """Build a candidate that crashes, hangs or gives wrong answers, by its choice of `run`."""
    fault, link = FAULTS.get(candidates._carried(module)["run"], ""), libraries.link

    def link_with_fault(target, modules, sources, flags):
        assert LAUNCH in sources["trial.c"]
        trial = sources["trial.c"].replace(LAUNCH, fault + LAUNCH)
        return link(target, modules, sources | {"trial.c": trial}, flags)

    libraries.link = link_with_fault
    try:
        return sound_build(signature, target, module, *rest)
    finally:
        libraries.link = link


def one_of_each(signature, target, seed):
    return ({"run": run} for run in itertools.chain(FAULTS, [8192]))
