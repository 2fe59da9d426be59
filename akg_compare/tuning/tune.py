"""`tune`: finds a faster schedule for a call, and records it for later calls to use."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import numbers
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from akg_compare.diffing import measure
from akg_compare.dispatch import function as dispatch
from akg_compare.errors import OptionError, ShapeError, TargetError
from akg_compare.interop import arrays
from akg_compare.plan import steps as planning
from akg_compare.plan.steps import View
from akg_compare.progress import progress_bar
from akg_compare.runtime import records, settings, targets
from akg_compare.shapes.dims import Dim, is_integer
from akg_compare.shapes.spec import Spec
from akg_compare.trace import specs as tracing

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
    >>> ac.tune(ac.less, ac.Spec((64, 4096), "float32"), row, trials=2).speedup >= 1.0
    True
    """
    started, (trials, seconds) = time.monotonic(), _budget(trials, seconds, seed)
    remote = _tracker(tracker, key)
    given = [
        each if isinstance(each, Spec) else arrays.take(each, f"spec {n}")
        for n, each in enumerate(specs, 1)
    ]
    described = [
        Spec(each.shape, each.dtype) if hasattr(each, "strides") else each for each in given
    ]
    call = (
        _trace_diff(described, options)
        if function is measure.diff
        else tracing.trace(function, described, options)
    )
    machine = tracing.target_of(target)
    if remote is None:
        _check_here(machine)
    views = [_view(each) for each in (*given, *call.inputs[len(given) :])]
    steps = planning.plan(call.program, views).steps
    if not steps:
        raise ShapeError("the specs have no elements, so there is nothing to time; give real sizes")
    for package in ("cloudpickle", "psutil", "tornado"):
        if importlib.util.find_spec(package) is None:
            raise TargetError(
                f'tuning needs {package}; run `pip install ".[tune]"` in a checkout of akg-compare'
            )
    # Before the search, so that a folder which cannot be made loses nothing.
    settings.tuning_folder().mkdir(parents=True, exist_ok=True)

    from akg_compare.tuning import bench, search

    text = f"{tracing.name_of(function)}({', '.join(map(repr, call.inputs))})"
    found, written = [], []
    with progress_bar("Tuning", min(trials, 8 * DEFAULT_TRIALS)) as advance:
        for number, step in enumerate(steps, 1):
            budget = search.Budget(
                max(trials // len(steps), 1), started + seconds * number / len(steps)
            )
            scalars = call.program.scalar_words(call.inputs, step.work.scalars)
            known = records.choices_for(step.signature, machine, step.elements)
            result = search.search(
                step,
                scalars,
                machine,
                budget,
                seed,
                known,
                remote and bench.Tracker(*remote),
                advance,
            )
            found.append(result)
            # A record that has just lost to the default is replaced by one that chooses nothing.
            if result.best != result.default or known:
                choices = result.best if result.best != result.default else {}
                hardware = records.hardware_of(machine)
                timings = (result.default_seconds, result.best_seconds)
                written.append(
                    records.store(
                        records.Record(
                            step.signature.digest(),
                            hardware,
                            step.elements,
                            choices,
                            text,
                            *timings,
                        )
                    )
                )
                dispatch.forget_plans()
    return TuneResult(
        sum(each.default_seconds for each in found),
        sum(each.best_seconds for each in found),
        _numbered([each.default for each in found]),
        _numbered([each.best for each in found]),
        sum(each.trials for each in found),
        sum(each.failures for each in found),
        tuple(written),
    )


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
    if not (
        host and port.isascii() and port.isdigit() and int(port) < 2**16 and isinstance(key, str)
    ):
        raise OptionError(
            f"tracker is {address!r} and key is {key!r}; give both 'host:port' and a key"
        )
    return host, int(port), key


def _check_here(machine: targets.Target) -> None:
    targets.check_runnable(machine, f"a kernel for {machine.name}")
    if machine.kind == "cuda":
        from akg_compare.runtime import driver

        if (present := driver.target_of(0)) != machine:
            raise TargetError(
                f"target is {machine.name}, but this GPU is {present.name}; tune for that, "
                "or through a tracker"
            )


def _trace_diff(specs: Sequence[Any], options: dict[str, Any]) -> tracing.Call:
    if (
        len(specs) != 2
        or not all(isinstance(each, Spec) for each in specs)
        or str(specs[0].shape) != str(specs[1].shape)
    ):
        raise ShapeError("diff takes two specs of one shape")
    kinds = (*((each.dtype, each.ndim) for each in specs), *[("weak_float", 0)] * 2)
    traced = measure.figures.traced(True if options.get("equal_nan") else None, kinds)
    return tracing.Call(traced.program, True, (*specs, 1e-5, 1e-8))


def _view(operand: Any) -> View:
    if not isinstance(operand, Spec):
        return arrays.view_of(operand)
    if any(isinstance(size, Dim) for size in operand.shape):
        raise ShapeError(
            f"{operand} has a named size, which cannot be timed; give a typical number for it"
        )
    return View.dense(operand.dtype, operand.shape)


def _numbered(choices: Sequence[dict[str, int]]) -> dict[str, int]:
    if len(choices) == 1:
        return choices[0]
    return {
        f"{name} {n}": value for n, each in enumerate(choices, 1) for name, value in each.items()
    }
