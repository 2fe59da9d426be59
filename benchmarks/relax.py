"""The relax group: each row as a user's TE, beside the call on arrays.

It runs under `ac.compile`, and then inside Relax under `schedules.schedule`.
"""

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


_COUNT_NAN = Row(
    "x != x", lambda x: ac.not_equal(x, x), lambda xp, x: x != x, COMPARISONS[0].operands[:1]
)
Function = Callable[..., Any]


def run(settings: Settings) -> Group:
    os.environ.update({f"TVM_{name}": str(value) for name, value in _THREADS.items()})
    rows = select((n for n in (_COUNT_NAN, *COMPARISONS, *FUSED) if not n.exits_early), settings)
    seconds = settings.seconds or _SECONDS
    results = [_measure(row, f"{row.name}, ac.compile", _compiled, 1.1, seconds) for row in rows]
    results += [_measure(row, row.name, _in_relax, 1.5, seconds) for row in rows]
    notes = ["A row that gives a mask is counted. Under ac.compile, its first size is symbolic."]
    return Group("relax", [_ARRAYS], results, notes=notes if results else [])


def _measure(row: Row, name: str, build: Function, goal: float, seconds: float) -> Result:
    announce(name)
    operands = draw(row.operands)
    expected = np.asarray(row.expected(operands))
    is_mask = expected.dtype == bool and expected.ndim

    def function(*values: Any) -> Any:
        return ac.count(row.ours(*values)) if is_mask else row.ours(*values)

    on_arrays = ac.compile(function, *operands)
    calls = {ALLOCATING: build(*_as_te(function, operands)), _ARRAYS: partial(on_arrays, *operands)}
    result, found = Result(name), calls[ALLOCATING]()
    found = found.numpy() if build is _in_relax else found
    if not np.array_equal(found, expected.sum() if is_mask else expected):
        result.drop(ALLOCATING, FAILED, "wrong result")
    result.times = timing.interleave(
        {n: timing.bursts(c, seconds) for n, c in calls.items()}, seconds
    )
    cost = ratio(result.ours, result.times[_ARRAYS])
    result.goals.append(Goal("x the time on arrays", cost, goal, at_most=True))
    return result


def _as_te(function: Function, operands: list[Any]) -> tuple[Function, list[np.ndarray]]:
    """Return the function on TE tensors, and the arrays that those stand for."""
    from tvm import te

    # TE has neither strides nor complex numbers: it gets the memory as it lies.
    def stored(x: np.ndarray) -> np.ndarray:
        return x.view(x.real.dtype) if x.dtype.kind == "c" else x.T if np.isfortran(x) else x

    def seen(x: np.ndarray, tensor: Any) -> Any:
        if x.dtype.kind == "c":
            real = te.compute(shape := [tensor.shape[0] // 2], lambda i: tensor[2 * i])
            return ac.Complex(real, te.compute(shape, lambda i: tensor[2 * i + 1]))
        shape = [*tensor.shape][::-1]
        return te.compute(shape, lambda i, j: tensor[j, i]) if np.isfortran(x) else tensor

    def stages(*tensors: Any) -> Any:
        given = iter(tensors)
        return function(*(seen(x, next(given)) if np.ndim(x) else x for x in operands))

    return stages, [np.ascontiguousarray(stored(x)) for x in operands if np.ndim(x)]


def _compiled(stages: Function, arrays: list[np.ndarray]) -> timing.Call:
    from tvm import te

    named = {len(arrays[0]): te.var("n", "int64")}
    inputs = [te.placeholder([named.get(n, n) for n in x.shape], x.dtype.name) for x in arrays]
    return partial(ac.compile(te.create_prim_func([*inputs, stages(*inputs)])), *arrays)


def _in_relax(stages: Function, arrays: list[np.ndarray]) -> timing.Call:
    import tvm
    from tvm import relax

    from akg_compare.schedules import schedule

    inputs = [relax.Var("x", relax.TensorType(x.shape, x.dtype.name)) for x in arrays]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit_te(stages, *inputs))
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    machine = relax.VirtualMachine(tvm.compile(schedule(builder.get()), target), tvm.cpu())
    return partial(machine["main"], *map(tvm.runtime.tensor, arrays))
