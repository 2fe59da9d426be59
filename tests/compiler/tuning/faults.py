"""Searches with spoilt candidates or given times. They run in the tuner's own processes."""

from pathlib import Path

from akg_compare.compiler.codegen import linking
from akg_compare.compiler.tuning import bench, candidates, evolution, search

sound_build, sound_run = candidates.build, bench.Bench.run
LAUNCH = "status = akg_own_entry(frame);"
FAULTS = {
    512: "__builtin_trap();",
    1024: "for (;;) now();",
    # Fast, since it does nothing, and so the winner unless answers are checked.
    2048: ";",
}


def library(*request):
    return Path(sound_build(*request)).read_bytes()


def spoilt_build(step, target, choices):
    """Build a candidate that crashes, hangs or gives wrong answers, by its choice of `run`."""
    fault, link = FAULTS.get(choices["run"], LAUNCH), linking.link

    def link_with_fault(machine, modules, sources, flags):
        assert LAUNCH in sources["trial.c"]
        trial = sources["trial.c"].replace(LAUNCH, fault)
        return link(machine, modules, sources | {"trial.c": trial}, flags)

    linking.link = link_with_fault
    try:
        return sound_build(step, target, choices)
    finally:
        linking.link = link


def among_spoilt_candidates(job, target, *request):
    def run_impatiently(self, built, together=False):
        for each in built:
            self._runner.pool._timeout = 2 if each.choices["run"] == 1024 else bench.RUN_SECONDS
            yield from sound_run(self, [each])

    # The hang comes first, so that its limit need not cover starting a worker after the crash.
    default = evolution.default_choices(job.step.signature, target).taken
    evolution.Evolution.propose = lambda *_: [
        default | {"run": n} for n in (*(1024, 512, 2048), 8192)
    ]
    candidates.build, bench.Bench.run, bench.Bench.seconds = (
        spoilt_build,
        run_impatiently,
        lambda *_: 1,
    )
    return search.search(job, target, *request)


def where_the_default_takes_twice_as_long(job, target, *request):
    """Candidates are built, run and checked as usual, but the times that decide are given."""
    default = evolution.default_choices(job.step.signature, target).taken
    bench.Bench.seconds = lambda _, built: 2.0 if built.choices == default else 1.0
    return search.search(job, target, *request)


def where_only_a_fine_grain_or_few_threads_are_faster(*request):
    def seconds(_, built):
        return (
            1.0
            if built.choices.get("grain") == 48 << 10 or built.choices.get("threads") == 128
            else 2.0
        )

    bench.Bench.seconds = seconds
    return search.fit(*request)
