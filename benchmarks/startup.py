"""The startup group: the cost of a call, of a new process, and of a new signature."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import akg_compare as ac
from benchmarks import peers, processes, timing
from benchmarks.contest import Case, announce, measure
from benchmarks.results import (
    ALLOCATING,
    FAILED,
    MISSING,
    NUMPY,
    Goal,
    Group,
    Result,
    Settings,
    ratio,
)
from benchmarks.rows import SMALL_CALL

_SECONDS = 2.0
# Prints the seconds of the first call, and fails if the result is wrong.
_FIRST_CALL = """
import time
import numpy as np
{prepare}
a = np.arange(16, dtype=np.float32)
b = a[::-1].copy()
start = time.perf_counter()
mask = less_equal(a, b)
print(time.perf_counter() - start)
if mask.tolist() != (a <= b).tolist():
    raise SystemExit("wrong result")
"""
_OURS = "from akg_compare import less_equal"
_START_THE_COMPILER = "\nless_equal(*np.zeros((2, 16), np.int8))"
_NUMBA = """
import numba
@numba.njit(parallel=True)
def less_equal(a, b):
    out = np.empty(a.size, np.bool_)
    for i in numba.prange(a.size):
        out[i] = a[i] <= b[i]
    return out
"""


def run(settings: Settings) -> Group:
    rows: dict[str, Callable[[str, Settings], Result]] = {
        SMALL_CALL.name: _plain_call,
        "less on torch tensors, 16": _torch_call,
        "compiled kernel, 16": _compiled_call,
        "loaded kernel, 16": _loaded_call,
        "new process to first result (NumPy: its import)": _new_process,
        "first call of a new signature": partial(_first_compile, is_started=True),
        "first compile of a process": partial(_first_compile, is_started=False),
    }
    results = [row(name, settings) for name, row in rows.items() if settings.wants_row(name)]
    return Group("startup", list(peers.chosen(settings)), results)


def _within_numpy(result: Result, bound: float) -> Result:
    cost = ratio(result.ours, result.times.get(NUMPY))
    result.goals.append(Goal("x NumPy's time", cost, bound, at_most=True))
    return result


def _plain_call(name: str, settings: Settings) -> Result:
    seconds = settings.seconds or _SECONDS
    return _within_numpy(measure(Case.on_host(SMALL_CALL), peers.chosen(settings), seconds), 3.0)


def _torch_call(name: str, settings: Settings) -> Result:
    announce(name)
    result, seconds = Result(name), settings.seconds or _SECONDS
    if find_spec("torch") is None:
        result.absent[ALLOCATING] = result.absent["torch"] = MISSING
        return result
    import torch

    a, b = torch.rand(16), torch.rand(16)
    calls = {ALLOCATING: partial(ac.less, a, b), "torch": partial(torch.less, a, b)}
    # The first call plans, and the second goes the way of those that are timed.
    if not all(torch.equal(calls[ALLOCATING](), a < b) for _ in range(2)):
        result.drop(ALLOCATING, FAILED, "wrong result")
        return result
    samplers = {who: timing.bursts(call, seconds, timing.wall_clock) for who, call in calls.items()}
    result.times.update(timing.interleave(samplers, seconds, on_cpu=True))
    cost = ratio(result.ours, result.times["torch"])
    result.goals.append(Goal("x torch's time", cost, 2.0, at_most=True))
    return result


def _compile() -> Any:
    spec = ac.Spec(("n",), "float32")
    return ac.compile(ac.less_equal, spec, spec, target="cpu")


def _compiled_call(name: str, settings: Settings) -> Result:
    return _kernel_call(name, _compile, settings)


def _loaded_call(name: str, settings: Settings) -> Result:
    with tempfile.TemporaryDirectory() as folder:

        def load() -> Any:
            _compile().export(Path(folder, "kernel"))
            return ac.load(Path(folder, "kernel"))

        return _kernel_call(name, load, settings)


def _kernel_call(name: str, make: Callable[[], Any], settings: Settings) -> Result:
    try:
        row = replace(SMALL_CALL, title=name.rpartition(",")[0], ours=make(), takes_out=True)
    except Exception as error:
        result = Result(name)
        result.drop(ALLOCATING, FAILED, error)
    else:
        contenders = {NUMPY: peers.PEERS[NUMPY]}
        result = measure(Case.on_host(row), contenders, settings.seconds or _SECONDS)
    return _within_numpy(result, 2.0)


def _new_process(name: str, settings: Settings) -> Result:
    announce(name)
    result = Result(name)
    scripts = {ALLOCATING: _FIRST_CALL.format(prepare=_OURS), NUMPY: "import numpy"}
    samplers = {who: lambda code=code: [processes.run(code)[0]] for who, code in scripts.items()}
    processes.race(result, samplers, settings.seconds or 2 * _SECONDS)
    return _within_numpy(result, 2.0)


def _first_compile(name: str, settings: Settings, is_started: bool) -> Result:
    def first_call(prepare: str) -> list[float]:
        with tempfile.TemporaryDirectory() as empty_cache:
            code = _FIRST_CALL.format(prepare=prepare + _START_THE_COMPILER * is_started)
            return [float(processes.run(code, AKG_COMPARE_HOME=empty_cache)[1])]

    announce(name)
    result = Result(name)
    samplers = {ALLOCATING: lambda: first_call(_OURS)}
    if find_spec("numba") is None:
        result.absent["Numba"] = MISSING
    elif settings.wants_peer("Numba"):
        samplers["Numba"] = lambda: first_call(_NUMBA)
    processes.race(result, samplers, settings.seconds or _SECONDS)
    if is_started:
        result.goals.append(Goal("x Numba", result.speedup("Numba"), 2.0))
    return result
