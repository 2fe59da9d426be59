"""`tune` and `tune_machine`: they start a search and store its result."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from akg_compare.api import arithmetic, comparisons, reductions
from akg_compare.compiler.export import design
from akg_compare.compiler.tuning import problems, search
from akg_compare.compiler.tuning.bench import Bench, Tracker
from akg_compare.errors import OptionError, ShapeError, TargetError
from akg_compare.frontend import signatures
from akg_compare.frontend.dispatch.function import forget_plans
from akg_compare.frontend.dispatch.runner import Runner
from akg_compare.frontend.fusion import Fused
from akg_compare.interop import kinds
from akg_compare.ir.plan.calls import plan
from akg_compare.ir.plan.strided import View
from akg_compare.ir.shapes.dims import Dim, is_integer
from akg_compare.ir.shapes.spec import Spec
from akg_compare.progress import progress_bar
from akg_compare.runtime import driver, processors, records, settings, targets
from akg_compare.runtime.choosing import target_of

DEFAULT_TRIALS = 64
MAX_TRIALS = 100_000
# With the start and the last trial, this keeps it under five minutes.
DEFAULT_SECONDS = 270.0


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """What a search found. With several passes, times are sums and choices are numbered by pass."""

    default_seconds: float
    best_seconds: float
    default_choices: dict[str, int]
    best_choices: dict[str, int]
    trials: int
    failures: int
    """Trials that crashed, hung or gave a wrong answer."""
    records: tuple[Path, ...]
    """The files written. None is when the default stands, unless it replaces an earlier record."""
    reason: str = ""
    """Why the default stands, if it does."""

    @property
    def default_stands(self) -> bool:
        """Whether no other schedule was confirmed to be faster."""
        return self.best_choices == self.default_choices

    @property
    def speedup(self) -> float:
        """The measured gain over the default schedule; 1.0 if it stands."""
        return 1.0 if self.default_stands else self.default_seconds / self.best_seconds

    def __str__(self) -> str:
        trials = f"after {self.trials} trial{'s' * (self.trials != 1)}"
        trials += f", of which {self.failures} failed"
        if self.default_stands:
            return f"The default stands, {trials}{self.reason and ': '}{self.reason}"
        return f"{self.speedup:.2f}x the default, {trials}"


def _budget(trials: int | None, seconds: float | None, seed: int) -> tuple[int, float]:
    if trials is not None and not (is_integer(trials) and 1 <= trials <= MAX_TRIALS):
        raise OptionError(f"trials is {trials!r}; give a whole number from 1 to {MAX_TRIALS}")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise OptionError(f"seconds is {seconds!r}; give a positive number")
    if not is_integer(seed):
        raise OptionError(f"seed is {seed!r}; give a whole number")
    return int(trials or (MAX_TRIALS if seconds else DEFAULT_TRIALS)), float(seconds or math.inf)


def _check_here(machine: targets.Target) -> None:
    targets.check_runnable(machine, f"a kernel for {machine.name}")
    if machine.kind == "cuda" and (present := driver.target_of(0)) != machine:
        raise TargetError(
            f"target is {machine.name}, but this GPU is {present.name}; tune for that, "
            "or through a tracker"
        )


@contextlib.contextmanager
def _bench(
    description: str, total: int, tracker: Tracker | None = None
) -> Iterator[tuple[Bench, Callable[[int], None]]]:
    """Yield a bench, and what advances the progress bar."""
    # Before the search, so that a folder which cannot be made loses nothing.
    settings.tuning_folder().mkdir(parents=True, exist_ok=True)
    with Bench(tracker) as bench, progress_bar(description, total) as advance:
        yield bench, advance


def _store(record: records.Record) -> Path:
    """Write a record, and have this process's next calls use it."""
    path = records.store(record)
    forget_plans()
    return path


def tune(
    function: object,
    /,
    *specs: object,
    target: object = "cpu",
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    tracker: str | None = None,
    key: str | None = None,
    **options: object,
) -> TuneResult:
    """Search the schedule of an operator, a fused function, `diff` or TE, at these fixed sizes.

    An array in place of a spec also gives its strides and values, and `out` is timed as in a call.
    A function from `te.create_prim_func` needs specs only if it has scalars or symbolic sizes.
    The search ends after `trials` candidates (64 by default) or after about `seconds`. With
    `tracker="host:port"` and `key`, candidates run on remote devices. A confirmed winner is stored,
    and later calls of nearby sizes use it.

    >>> row = ac.Spec((4096,), "float32")
    >>> ac.tune(ac.less, ac.Spec((64, 4096), "float32"), row, trials=2).trials
    2
    """
    started, (trials, seconds) = time.monotonic(), _budget(trials, seconds, seed)
    remote, machine = _tracker(tracker, key), target_of(target)
    text, jobs = (_of_te if design.is_tvms(function) else _of_call)(
        function, specs, options, machine
    )
    if remote is None:
        _check_here(machine)
    if not jobs:
        reason = "none of its passes has choices that can be timed"
        if design.is_tvms(function):
            reason += "; loops that are left to TVM's rules have none"
        return TuneResult(math.nan, math.nan, {}, {}, 0, 0, (), reason)

    # Passes that would share a record share a search, or the last would overwrite the others'.
    keys = [(job.step.signature, job.step.elements.bit_length()) for job in jobs]
    distinct, found, written = dict(zip(keys, jobs, strict=True)), {}, []
    with _bench("Tuning", min(trials, 8 * DEFAULT_TRIALS), remote) as (bench, advance):
        for number, (kernel, job) in enumerate(distinct.items(), 1):
            share = max(trials // len(distinct), 1), started + seconds * number / len(distinct)
            signature, elements = job.step.signature, job.step.elements
            known = records.choices_for(signature, machine, elements)
            fitted = processors.fitted(machine)
            found[kernel] = search.search(bench, job, fitted, *share, seed, known, advance)
            timings, (default, best) = found[kernel][:2], found[kernel][2:4]
            # A record that has just lost to the default is replaced by one that chooses nothing.
            if best != default or known:
                place = records.digest(signature), records.hardware_of(machine), elements
                choices = best if best != default else {}
                written.append(_store(records.Record(*place, choices, text, *timings)))
    before, after, defaults, bests, *_, reasons = zip(*(found[n] for n in keys), strict=True)
    *_, tried, failed, _ = zip(*found.values(), strict=True)
    times, chosen = (sum(before), sum(after)), (design.numbered(defaults), design.numbered(bests))
    by_pass = "; ".join(f"in pass {n}, {each}" for n, each in enumerate(reasons, 1))
    reason = (reasons[0] if len(set(reasons)) == 1 else by_pass) * all(reasons)
    return TuneResult(*times, *chosen, sum(tried), sum(failed), tuple(written), reason)


def _of_call(
    function: Any, specs: Sequence[object], options: dict[str, object], machine: targets.Target
) -> tuple[str, list[problems.Job]]:
    """Return a call's text for its records, and its jobs."""
    # A fused function may have a parameter of that name.
    is_own = isinstance(function, Fused) and "out" in inspect.signature(function).parameters
    out = None if is_own else options.pop("out", None)
    # A function that cannot be traced as a whole, such as `diff`, names the kernel to tune.
    if trace := getattr(function, "trace_for_tuning", None):
        call = trace(specs, options, machine.kind == "cuda")
    else:
        call = signatures.trace(function, specs, options)
    views = [_view(each, call.arrays.get(n)) for n, each in enumerate(call.inputs)]
    planned = plan(call.program, views, _out(out, call, views), on_gpu=machine.kind == "cuda")
    if not (jobs := problems.jobs(call, planned, out is not None)):
        _require_elements(views)
    return f"{signatures.name_of(function)}({', '.join(map(repr, call.inputs))})", jobs


def _of_te(
    function: object, specs: Sequence[object], options: dict[str, object], machine: targets.Target
) -> tuple[str, list[problems.Job]]:
    """Likewise for a user's TE, each of whose parts is a call of its own."""
    user, jobs = design.read(function, specs, options, on_gpu := machine.kind == "cuda"), []
    for call, views in (calls := [*user.calls()]):
        jobs += problems.jobs(call, plan(call.program, views, c_order=True, on_gpu=on_gpu), False)
    if not jobs:
        _require_elements([view for _, views in calls for view in views])
    most = max((each.step.elements for each in jobs), default=0)
    jobs = [each for each in jobs if each.step.elements * problems.WORTH_TUNING >= most]
    return f"{user.name}({', '.join(map(str, user.ports))})", jobs


def _require_elements(views: Sequence[View]) -> None:
    if any(0 in each.shape for each in views):
        raise ShapeError("the specs have no elements, so there is nothing to time; give real sizes")


def _out(out: object, call: signatures.Call, views: Sequence[View]) -> View | None:
    """Return the view that kernels write to, if that is `out`."""
    if out is None:
        return None
    (spec,), arrays = signatures.described([out])
    runner, view = Runner(call.program, call.is_tuple), _view(spec, arrays.get(0))
    runner.check_out(view, views)
    return view if runner.can_write_to(view, is_operand=False) else None


def _tracker(address: object, key: object) -> Tracker | None:
    if address is None and key is None:
        return None
    host, _, port = str(address).rpartition(":")
    is_port = port.isascii() and port.isdigit()
    if not (host and is_port and int(port) < 2**16 and isinstance(key, str)):
        raise OptionError(
            f"tracker is {address!r} and key is {key!r}; give both 'host:port' and a key"
        )
    return host, int(port), key


def _view(operand: object, array: object) -> View:
    if array is not None or not isinstance(operand, Spec):
        return kinds.view_of(operand if array is None else array)
    if any(isinstance(size, Dim) for size in operand.shape):
        raise ShapeError(
            f"{operand} has a named size, which cannot be timed; give a typical number for it"
        )
    return View.dense(operand.dtype, operand.shape)


def _floats(*shape: int, order: tuple[int, ...] | None = None) -> View:
    return View.dense("float32", shape, order)


def _count_between(x: np.ndarray, low: float, high: float) -> object:
    return reductions.count((x >= low) & (x < high))


_LARGE, _MEDIUM, _SMALL = _floats(1 << 24), _floats(1 << 21), _floats(1 << 16)
# Calls in and out of the caches, for each of the schedules' rules, and whether each has an `out`.
SUITE: list[tuple[Callable[..., object], tuple[View, ...], bool]] = [
    (comparisons.less, (_LARGE, _LARGE), True),
    (comparisons.less, (_SMALL, _SMALL), False),
    (arithmetic.add, (_LARGE, _LARGE), True),
    (arithmetic.add, (_MEDIUM, _MEDIUM), False),
    (_count_between, (_LARGE, _floats(), _floats()), False),
    (comparisons.less, (_floats(600, 30_011), _floats(600, 1)), False),
    (comparisons.less, (_floats(4096, 4096), _floats(4096, 4096, order=(1, 0))), True),
    (comparisons.less, (_floats(1000, 1500), _floats(1000, 1500, order=(1, 0))), False),
]


def tune_machine(target: object = "cpu", *, seconds: float | None = None) -> TuneResult:
    """Fit the numbers that all default schedules start from to this CPU's model, or to this GPU.

    It stops after about `seconds`, 270 by default, and stores only what it has confirmed by then.
    The result's times are geometric means over a suite of calls.

    >>> "stream_from" in ac.tune_machine(seconds=0.1).best_choices
    True
    """
    _, seconds = _budget(None, DEFAULT_SECONDS if seconds is None else seconds, 0)
    deadline = time.monotonic() + seconds
    _check_here(machine := target_of(target))
    jobs = []
    for function, views, has_out in SUITE:
        call = signatures.trace(function, [Spec(each.shape, each.dtype) for each in views], {})
        planned = plan(call.program, views, on_gpu=machine.kind == "cuda")
        jobs += problems.jobs(call, planned, has_out)
    with _bench("Fitting", len(processors.OFFERED[machine.kind])) as (bench, advance):
        found = search.fit(bench, jobs, processors.fitted(machine), deadline, advance)
    place = processors.MACHINE, processors.hardware_of(machine), 1
    record = records.Record(*place, found.best, "the default schedules", *found[:2])
    return TuneResult(*found[:6], () if found.reason else (_store(record),), found.reason)
