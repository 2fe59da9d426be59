"""`tune`: finds a faster schedule for a call, and records it for later calls to use."""

import contextlib
import dataclasses
import importlib.util
import math
import numbers
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from akg_compare.diffing import measure
from akg_compare.dispatch.function import forget_plans
from akg_compare.errors import OptionError, ShapeError, TargetError
from akg_compare.interop import kinds
from akg_compare.ir.operands import kind_of
from akg_compare.plan.steps import plan
from akg_compare.plan.views import View
from akg_compare.progress import progress_bar
from akg_compare.runtime import cache, driver, records, settings, targets
from akg_compare.runtime.choosing import target_of
from akg_compare.shapes.dims import Dim, is_integer
from akg_compare.shapes.spec import Spec
from akg_compare.trace import signatures

DEFAULT_TRIALS = 64
MAX_TRIALS = 100_000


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
    """The files written. None is, when the default schedule stays the best."""

    @property
    def speedup(self) -> float:
        """The measured gain over the default schedule; 1.0 if no gain was confirmed."""
        return self.default_seconds / self.best_seconds


def tune(
    function: Callable[..., Any],
    /,
    *specs: Any,
    target: Any = "cpu",
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    tracker: str | None = None,
    key: str | None = None,
    **options: Any,
) -> TuneResult:
    """Search the schedule of an operator, a fused function or `diff`, at these fixed sizes.

    An array in place of a spec also gives its strides. The search ends after `trials` candidates
    (64 by default) or after about `seconds`. With `tracker="host:port"` and `key`, candidates run
    on remote devices. A confirmed winner is stored, and later calls of nearby sizes use it.

    >>> row = ac.Spec((4096,), "float32")
    >>> ac.tune(ac.less, ac.Spec((64, 4096), "float32"), row, trials=2).trials
    2
    """
    started, (trials, seconds) = time.monotonic(), _budget(trials, seconds, seed)
    remote = _tracker(tracker, key)
    numbered = enumerate(specs, 1)
    given = [x if isinstance(x, Spec) else kinds.take(x, f"spec {n}") for n, x in numbered]
    described = [Spec(x.shape, x.dtype) if hasattr(x, "strides") else x for x in given]
    if function is measure.diff:
        call = _trace_diff(described, options)
    else:
        call = signatures.trace(function, described, options)
    machine = target_of(target)
    if remote is None:
        _check_here(machine)
    views = [_view(each) for each in (*given, *call.inputs[len(given) :])]
    steps = plan(call.program, views).steps
    if not steps:
        raise ShapeError("the specs have no elements, so there is nothing to time; give real sizes")
    for package in ("cloudpickle", "psutil", "tornado"):
        if importlib.util.find_spec(package) is None:
            raise TargetError(
                f'tuning needs {package}; run `pip install ".[tune]"` in a checkout of akg-compare'
            )
    # Before the search, so that a folder which cannot be made loses nothing.
    settings.tuning_folder().mkdir(parents=True, exist_ok=True)

    text = f"{signatures.name_of(function)}({', '.join(map(repr, call.inputs))})"
    found, written = [], []
    with (
        progress_bar("Tuning", min(trials, 8 * DEFAULT_TRIALS)) as advance,
        # A worker of its own, so that other threads can go on compiling.
        contextlib.closing(cache.compiler().Worker()) as worker,
    ):
        for number, step in enumerate(steps, 1):
            budget = max(trials // len(steps), 1), started + seconds * number / len(steps)
            scalars = call.program.scalar_values(call.inputs, step.work.scalars)
            known = records.choices_for(step.signature, machine, step.elements)
            request = step, scalars, machine, *budget, seed, known, remote
            result = worker.call("akg_compare.tuning.search:search", request, advance)
            found.append(result)
            *timings, default, best = result[:4]
            # A record that has just lost to the default is replaced by one that chooses nothing.
            if best != default or known:
                place = records.digest(step.signature), records.hardware_of(machine), step.elements
                choices = best if best != default else {}
                written.append(records.store(records.Record(*place, choices, text, *timings)))
                forget_plans()
    default_seconds, best_seconds, defaults, bests, tried, failed = zip(*found, strict=True)
    times = sum(default_seconds), sum(best_seconds)
    chosen = _numbered(defaults), _numbered(bests)
    return TuneResult(*times, *chosen, sum(tried), sum(failed), tuple(written))


def _budget(trials: Any, seconds: Any, seed: Any) -> tuple[int, float]:
    if trials is not None and not (is_integer(trials) and 1 <= trials <= MAX_TRIALS):
        raise OptionError(f"trials is {trials!r}; give a whole number from 1 to {MAX_TRIALS}")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise OptionError(f"seconds is {seconds!r}; give a positive number")
    if not is_integer(seed):
        raise OptionError(f"seed is {seed!r}; give a whole number")
    return int(trials or (MAX_TRIALS if seconds else DEFAULT_TRIALS)), float(seconds or math.inf)


def _tracker(address: Any, key: Any) -> tuple[str, int, str] | None:
    if address is None and key is None:
        return None
    host, _, port = str(address).rpartition(":")
    is_port = port.isascii() and port.isdigit()
    if not (host and is_port and int(port) < 2**16 and isinstance(key, str)):
        raise OptionError(
            f"tracker is {address!r} and key is {key!r}; give both 'host:port' and a key"
        )
    return host, int(port), key


def _check_here(machine: targets.Target) -> None:
    targets.check_runnable(machine, f"a kernel for {machine.name}")
    if machine.kind == "cuda" and (present := driver.target_of(0)) != machine:
        raise TargetError(
            f"target is {machine.name}, but this GPU is {present.name}; tune for that, "
            "or through a tracker"
        )


def _trace_diff(specs: Sequence[Any], options: dict[str, Any]) -> signatures.Call:
    is_pair = len(specs) == 2 and all(isinstance(each, Spec) for each in specs)
    if not is_pair or str(specs[0].shape) != str(specs[1].shape):
        raise ShapeError("diff takes two specs of one shape")
    inputs, equal_nan = (*specs, 1e-5, 1e-8), True if options.get("equal_nan") else None
    runner = measure.figures.traced(equal_nan, tuple(map(kind_of, inputs))).runner
    return signatures.Call(runner.program, True, inputs)


def _view(operand: Any) -> View:
    if not isinstance(operand, Spec):
        return kinds.view_of(operand)
    if any(isinstance(size, Dim) for size in operand.shape):
        raise ShapeError(
            f"{operand} has a named size, which cannot be timed; give a typical number for it"
        )
    return View.dense(operand.dtype, operand.shape)


def _numbered(choices: Sequence[dict[str, int]]) -> dict[str, int]:
    if len(choices) == 1:
        return choices[0]
    passes = enumerate(choices, 1)
    return {f"{name} {n}": value for n, each in passes for name, value in each.items()}
