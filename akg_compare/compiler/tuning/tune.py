"""`tune`: finds a faster schedule for a call, and records it for later calls to use."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from akg_compare.compiler.export.design import numbered
from akg_compare.compiler.tuning import problems
from akg_compare.compiler.tuning.searching import (
    DEFAULT_TRIALS,
    TuneResult,
    budget,
    check_here,
    searcher,
    store,
)
from akg_compare.errors import OptionError, ShapeError
from akg_compare.frontend import signatures
from akg_compare.frontend.dispatch.runner import Runner
from akg_compare.frontend.fusion import Fused
from akg_compare.interop import kinds
from akg_compare.ir.operands import kind_of
from akg_compare.ir.plan.calls import plan
from akg_compare.ir.plan.strided import View
from akg_compare.ir.shapes.dims import Dim
from akg_compare.ir.shapes.spec import Spec
from akg_compare.runtime import processors, records
from akg_compare.runtime.choosing import target_of
from akg_compare.verify.tensors import kernels, measure, short_cuts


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

    An array in place of a spec also gives its strides and values, and `out` is timed as in a call.
    The search ends after `trials` candidates (64 by default) or after about `seconds`. With
    `tracker="host:port"` and `key`, candidates run on remote devices. A confirmed winner is stored,
    and later calls of nearby sizes use it.

    >>> row = ac.Spec((4096,), "float32")
    >>> ac.tune(ac.less, ac.Spec((64, 4096), "float32"), row, trials=2).trials
    2
    """
    started, (trials, seconds) = time.monotonic(), budget(trials, seconds, seed)
    remote, machine = _tracker(tracker, key), target_of(target)
    # A fused function may have a parameter of that name.
    is_own = isinstance(function, Fused) and "out" in inspect.signature(function).parameters
    out = None if is_own else options.pop("out", None)
    if function is measure.diff:
        call = _trace_diff(specs, options, machine.kind == "cuda")
    else:
        call = signatures.trace(function, specs, options)
    if remote is None:
        check_here(machine)
    views = [_view(each, call.arrays.get(n)) for n, each in enumerate(call.inputs)]
    planned = plan(call.program, views, _out(out, call, views), on_gpu=machine.kind == "cuda")
    jobs = problems.jobs(call, planned, out is not None)
    if not jobs:
        raise ShapeError("the specs have no elements, so there is nothing to time; give real sizes")

    text = f"{signatures.name_of(function)}({', '.join(map(repr, call.inputs))})"
    found, written = [], []
    with searcher("Tuning", min(trials, 8 * DEFAULT_TRIALS)) as run:
        for number, job in enumerate(jobs, 1):
            share = max(trials // len(jobs), 1), started + seconds * number / len(jobs)
            signature, elements = job.step.signature, job.step.elements
            known = records.choices_for(signature, machine, elements)
            found.append(
                run("search:search", job, processors.fitted(machine), *share, seed, known, remote)
            )
            *timings, default, best = found[-1][:4]
            # A record that has just lost to the default is replaced by one that chooses nothing.
            if best != default or known:
                place = records.digest(signature), records.hardware_of(machine), elements
                choices = best if best != default else {}
                written.append(store(records.Record(*place, choices, text, *timings)))
    default_seconds, best_seconds, defaults, bests, tried, failed = zip(*found, strict=True)
    times, chosen = (sum(default_seconds), sum(best_seconds)), (numbered(defaults), numbered(bests))
    return TuneResult(*times, *chosen, sum(tried), sum(failed), tuple(written))


def _out(out: Any, call: signatures.Call, views: Sequence[View]) -> View | None:
    """Return the view that kernels write to, if that is `out`."""
    if out is None:
        return None
    (spec,), arrays = signatures.described([out])
    runner, view = Runner(call.program, call.is_tuple), _view(spec, arrays.get(0))
    runner.check_out(view, views)
    return view if runner.can_write_to(view, is_operand=False) else None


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


def _trace_diff(given: Sequence[Any], options: dict[str, Any], on_gpu: bool) -> signatures.Call:
    specs, arrays = signatures.described(given)
    is_pair = len(specs) == 2 and all(isinstance(each, Spec) for each in specs)
    if not is_pair or str(specs[0].shape) != str(specs[1].shape):
        raise ShapeError("diff takes two specs of one shape")
    inputs, equal_nan = (*specs, 1e-5, 1e-8), True if options.get("equal_nan") else None
    size = math.prod(each for each in specs[0].shape if isinstance(each, int))
    is_usual = short_cuts.assumes_finite(size, [each.dtype for each in specs])
    finite = kernels.finite_figures_on_gpu if on_gpu else kernels.finite_figures
    kernel, option = (finite, None) if is_usual else (kernels.figures, equal_nan)
    runner = kernel.traced(option, tuple(map(kind_of, inputs))).runner
    return signatures.Call(runner.program, True, inputs, arrays)


def _view(operand: Any, array: Any) -> View:
    if array is not None or not isinstance(operand, Spec):
        return kinds.view_of(operand if array is None else array)
    if any(isinstance(size, Dim) for size in operand.shape):
        raise ShapeError(
            f"{operand} has a named size, which cannot be timed; give a typical number for it"
        )
    return View.dense(operand.dtype, operand.shape)
