"""Searches with spoilt candidates or given times. They run in the tuner's own processes."""

import itertools

from akg_compare.codegen import linking
from akg_compare.tuning import bench, candidates, search

sound_build, sound_run = candidates.build, bench.Bench.run
TIMED_BATCH = 3
LAUNCH = "status = akg_own_entry(frame);"
FAULTS = {
    512: "__builtin_trap();",
    1024: "for (;;) now();",
    # Fast, since it does nothing, and so the winner unless answers are checked.
    2048: ";",
}


def built(step, target, choices):
    return sound_build(step, target, candidates.carrier(choices))


def spoilt_build(step, target, module, *rest):
    """Build a candidate that crashes, hangs or gives wrong answers, by its choice of `run`."""
    fault, link = FAULTS.get(candidates._carried(module)["run"], LAUNCH), linking.link

    def link_with_fault(machine, modules, sources, flags):
        assert LAUNCH in sources["trial.c"]
        trial = sources["trial.c"].replace(LAUNCH, fault)
        return link(machine, modules, sources | {"trial.c": trial}, flags)

    linking.link = link_with_fault
    try:
        return sound_build(step, target, module, *rest)
    finally:
        linking.link = link


def among_spoilt_candidates(*request):
    def run_impatiently(self, built, together=False):
        for number, each in enumerate(built):
            self._runner.pool._timeout = 2 if together and number == 1 else bench.RUN_SECONDS
            yield from sound_run(self, [each])

    # The hang comes first, so that its limit need not cover starting a worker after the crash.
    runs = itertools.chain((1024, 512, 2048), [8192])
    candidates.draws = lambda *_: ({"run": run} for run in runs)
    candidates.build, bench.Bench.run = spoilt_build, run_impatiently
    return search.search(*request)


def where_the_default_takes_twice_as_long(*request):
    """Candidates are built, run and checked as usual, but their times are given."""
    outcomes = {}

    def run(self, built, together=False):
        if together:
            for each, outcome in zip(built, sound_run(self, built, together), strict=True):
                outcomes[each.artifact_path] = outcome._replace(seconds=1.0 if outcomes else 2.0)
        return [outcomes[each.artifact_path] for each in built]

    bench.Bench.run, search._TIMED_BATCH = run, TIMED_BATCH
    return search.search(*request)
