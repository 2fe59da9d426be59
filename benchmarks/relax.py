"""The relax group: each row inside Relax under `schedules.schedule`, beside the call on arrays."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import timing
from benchmarks.contest import announce
from benchmarks.machine import CORES
from benchmarks.operands import draw
from benchmarks.results import ALLOCATING, FAILED, Goal, Group, Result, Settings, ratio
from benchmarks.rows import COMPARISONS, FUSED, Row
from benchmarks.throughput import select

_SECONDS = 1.5
_ARRAYS = "on arrays"
# By default TVM takes half of the cores, pins the caller to one, and spins for 0.4 s.
_THREADS = {"NUM_THREADS": CORES, "BIND_THREADS": 0, "THREAD_POOL_SPIN_COUNT": 10_000}


def run(settings: Settings) -> Group:
    os.environ.update({f"TVM_{name}": str(value) for name, value in _THREADS.items()})
    rows = select((row for row in COMPARISONS + FUSED if not row.exits_early), settings)
    results = [_measure(row, settings.seconds or _SECONDS) for row in rows]
    notes = ["A row that gives a mask is counted."] if results else []
    return Group("relax", [_ARRAYS], results, notes=notes)


def _measure(row: Row, seconds: float) -> Result:
    announce(row.name)
    operands = draw(row.operands)
    expected = np.asarray(row.expected(operands))
    is_mask = expected.dtype == bool and expected.ndim

    def function(*values: Any) -> Any:
        return ac.count(row.ours(*values)) if is_mask else row.ours(*values)

    on_arrays = ac.compile(function, *operands)
    calls = {ALLOCATING: _in_relax(function, operands), _ARRAYS: partial(on_arrays, *operands)}
    result = Result(row.name)
    if not np.array_equal(calls[ALLOCATING]().numpy(), expected.sum() if is_mask else expected):
        result.drop(ALLOCATING, FAILED, "wrong result")
    result.times = timing.interleave(
        {n: timing.bursts(c, seconds) for n, c in calls.items()}, seconds
    )
    cost = ratio(result.ours, result.times[_ARRAYS])
    result.goals.append(Goal("x the time on arrays", cost, 1.5, at_most=True))
    return result


def _in_relax(function: Callable[..., Any], operands: list[Any]) -> timing.Call:
    import tvm
    from tvm import relax, te

    from akg_compare.schedules import schedule

    # Relax has neither strides nor complex numbers: it gets the memory as it lies.
    def stored(x: np.ndarray) -> np.ndarray:
        return x.view(x.real.dtype) if x.dtype.kind == "c" else x.T if np.isfortran(x) else x

    def seen(x: np.ndarray, tensor: Any) -> Any:
        if x.dtype.kind == "c":
            real = te.compute(x.shape, lambda i: tensor[2 * i])
            return ac.Complex(real, te.compute(x.shape, lambda i: tensor[2 * i + 1]))
        return te.compute(x.shape, lambda i, j: tensor[j, i]) if np.isfortran(x) else tensor

    def stages(*tensors: Any) -> Any:
        given = iter(tensors)
        return function(*(seen(x, next(given)) if np.ndim(x) else x for x in operands))

    arrays = [np.ascontiguousarray(stored(x)) for x in operands if np.ndim(x)]
    inputs = [relax.Var("x", relax.TensorType(x.shape, x.dtype.name)) for x in arrays]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit_te(stages, *inputs))
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    machine = relax.VirtualMachine(tvm.compile(schedule(builder.get()), target), tvm.cpu())
    return partial(machine["main"], *map(tvm.runtime.tensor, arrays))
