"""`tune_machine`: fits the default schedules to this CPU or GPU."""

import time
from typing import Any

from akg_compare.api import arithmetic, comparisons, reductions
from akg_compare.compiler.tuning import problems
from akg_compare.compiler.tuning.searching import TuneResult, budget, check_here, searcher, store
from akg_compare.frontend import signatures
from akg_compare.ir.plan.calls import plan
from akg_compare.ir.plan.strided import View
from akg_compare.ir.shapes.spec import Spec
from akg_compare.runtime import processors, records
from akg_compare.runtime.choosing import target_of

# With the start and the last trial, this keeps it under five minutes.
DEFAULT_SECONDS = 270.0


def _floats(*shape: int, order: tuple[int, ...] | None = None) -> View:
    return View.dense("float32", shape, order)


def _count_between(x: Any, low: Any, high: Any) -> Any:
    return reductions.count((x >= low) & (x < high))


_LARGE, _MEDIUM, _SMALL = _floats(1 << 24), _floats(1 << 21), _floats(1 << 16)
# Calls in and out of the caches, for each of the schedules' rules, and whether each has an `out`.
SUITE: list[tuple[Any, tuple[View, ...], bool]] = [
    (comparisons.less, (_LARGE, _LARGE), True),
    (comparisons.less, (_SMALL, _SMALL), False),
    (arithmetic.add, (_LARGE, _LARGE), True),
    (arithmetic.add, (_MEDIUM, _MEDIUM), False),
    (_count_between, (_LARGE, _floats(), _floats()), False),
    (comparisons.less, (_floats(600, 30_011), _floats(600, 1)), False),
    (comparisons.less, (_floats(4096, 4096), _floats(4096, 4096, order=(1, 0))), True),
    (comparisons.less, (_floats(1000, 1500), _floats(1000, 1500, order=(1, 0))), False),
]


def tune_machine(target: Any = "cpu", *, seconds: float | None = None) -> TuneResult:
    """Fit the numbers that all default schedules start from to this CPU's model, or to this GPU.

    It stops after about `seconds`, 270 by default, and stores only what it has confirmed by then.
    The result's times are geometric means over a suite of calls.

    >>> "stream_from" in ac.tune_machine(seconds=0.1).best_choices
    True
    """
    _, seconds = budget(None, DEFAULT_SECONDS if seconds is None else seconds, 0)
    deadline = time.monotonic() + seconds
    check_here(machine := target_of(target))
    jobs = []
    for function, views, has_out in SUITE:
        call = signatures.trace(function, [Spec(each.shape, each.dtype) for each in views], {})
        planned = plan(call.program, views, on_gpu=machine.kind == "cuda")
        jobs += problems.jobs(call, planned, has_out)
    with searcher("Fitting", len(processors.OFFERED[machine.kind])) as run:
        found = run("fitting:fit", jobs, processors.fitted(machine), deadline)
    *timings, default, best, trials, failures = found
    place = processors.MACHINE, processors.hardware_of(machine), 1
    record = records.Record(*place, best, "the default schedules", *timings)
    written = (store(record),) if best != default else ()
    return TuneResult(timings[0], timings[1], default, best, trials, failures, written)
