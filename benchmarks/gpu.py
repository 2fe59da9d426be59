"""The gpu group: rows on torch's CUDA tensors, beside eager torch, torch.compile and CuPy."""

from __future__ import annotations

import gc
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from benchmarks import timing
from benchmarks.contest import announce
from benchmarks.gpu_formulas import written_for
from benchmarks.gpu_operands import draw
from benchmarks.gpu_rows import ROWS, Row
from benchmarks.isolation import Child
from benchmarks.results import (
    ALLOCATING,
    FAILED,
    MISSING,
    NOT_APPLICABLE,
    OUT,
    Goal,
    Group,
    Result,
    Settings,
    ratio,
)
from benchmarks.throughput import beats_every_peer
from benchmarks.timing import Call

# By the contender, and the number of its form.
Calls = dict[tuple[str, int], Call]

EAGER, _COPY = "torch", "copy"
_COPY_BYTES, _REHEARSAL_SCALE = 2**30, 1 / 256
_SECONDS, _QUEUE_SECONDS, _LONGEST_QUEUE = 0.6, 0.02, 500
# The group's time, what a row takes when no peer compiles, and when a row counts as hung.
_BUDGET_SECONDS, _ROW_SECONDS, _HUNG_SECONDS = 540, 4, 120
_OUT_GOAL = 1.1


def run(settings: Settings) -> Group:
    peers = [name for name in PEERS if name == EAGER or settings.wants_peer(name)]
    group = Group("gpu", peers, [])
    if find_spec("torch") is None:
        group.notes.append("Not run: this group needs torch.")
        return group
    import torch

    on_gpu = settings.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        group.notes.append("Not run: torch finds no CUDA device. `--device cpu` rehearses it.")
        return group
    device = torch.cuda.get_device_name() if on_gpu else "the CPU, as a rehearsal"
    group.notes.append(f"On {device}; torch {torch.__version__}, CUDA {torch.version.cuda}.")

    chosen = [number for number, row in enumerate(ROWS) if settings.wants_row(row.name)]
    deadline = time.monotonic() + _BUDGET_SECONDS
    # A faulting kernel ruins its process's CUDA context, so the rows run in one that is replaced.
    with Child() as child:
        for done, number in enumerate(chosen):
            is_late = on_gpu and time.monotonic() + _ROW_SECONDS * (len(chosen) - done) > deadline
            result = _isolated(child, number, [EAGER] if is_late else peers, settings)
            if is_late and peers != [EAGER]:
                result.notes.append("no time was left for the other peers; run it with --rows")
            group.results.append(result)
            # A run that is cut short has then still shown its figures.
            times = (f"{name} {seconds * 1e6:.1f} us" for name, seconds in result.times.items())
            print(f"  {'; '.join([*times, *result.notes])}", file=sys.stderr, flush=True)
    return group


def _isolated(child: Child, number: int, peers: list[str], settings: Settings) -> Result:
    try:
        return child.call(_measure_numbered, number, peers, settings, timeout=_HUNG_SECONDS)
    except ChildProcessError as error:
        if peers == [EAGER]:
            result = Result(_sized(number, settings).name)
            result.drop(ALLOCATING, FAILED, str(error))
        else:
            result = _isolated(child, number, [EAGER], settings)
            result.notes.append(f"run again without the other peers, after {error}")
        return result


def _scale(settings: Settings) -> float:
    return 1 if settings.device == "cuda" else _REHEARSAL_SCALE


def _sized(number: int, settings: Settings) -> Row:
    return ROWS[number].scaled(settings.scale * _scale(settings))


def _measure_numbered(number: int, peers: list[str], settings: Settings) -> Result:
    import torch

    result = measure(_sized(number, settings), peers, settings)
    gc.collect()
    torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    return result


def measure(row: Row, peers: Sequence[str], settings: Settings) -> Result:
    """Check each contender against eager torch on the device, and time the right ones together."""
    import torch

    announce(row.name)
    result, operands = Result(row.name), draw(row.operands, settings.device)
    expected = written_for(torch, row.formula)(*operands)
    calls = _our_calls(row, operands, expected, result)
    for name in peers:
        calls |= _peer_calls(row, operands, expected, result, name)
    if row.limit_goal:
        size = int(_COPY_BYTES * _scale(settings))
        source = torch.empty(size, dtype=torch.uint8, device=settings.device).random_()
        calls[_COPY, 0] = partial(torch.empty_like(source).copy_, source)

    wait = torch.cuda.synchronize if settings.device == "cuda" else lambda: None
    seconds = settings.seconds or _SECONDS
    samplers = {key: queues(call, wait, seconds) for key, call in calls.items()}
    for (name, _), taken in timing.interleave(samplers, seconds, on_cpu=False).items():
        result.times[name] = min(taken, result.times.get(name, math.inf))

    if row.limit_goal:
        result.bandwidth = 2 * size / result.times.pop(_COPY)
        moved = sum(getattr(each, "nbytes", 0) for each in (*operands, expected))
        result.limit = moved / result.bandwidth
        result.goals.append(Goal("x limit", result.over_limit, round(row.limit_goal, 2), True))
    result.goals.append(beats_every_peer(result, round(row.peer_goal, 2)))
    if row.takes_out:
        cost = ratio(result.times.get(OUT), result.ours)
        result.goals.append(Goal("x the time, with out=", cost, _OUT_GOAL, at_most=True))
    return result


def queues(call: Call, wait: Call, seconds: float) -> timing.Sampler:
    """Return a sampler that queues calls and waits once: the slower of host and device counts."""

    def each_of(repeats: int) -> float:
        # The collector is off while timing, and a cycle could hold gigabytes of results.
        gc.collect(0)
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    length, repeats = min(_QUEUE_SECONDS, seconds), 1
    # A single call's time is mostly the wait, so the second round corrects the first.
    for _ in range(2):
        repeats = min(math.ceil(length / each_of(repeats)), _LONGEST_QUEUE)
    return lambda: [each_of(repeats)]


def agrees(row: Row, found: Any, expected: Any, *, ours: bool) -> bool:
    """Compare with torch's answer. A peer's may have another dtype."""
    import torch

    if row.on_host:
        found = torch.tensor(row.on_host(found) if ours else found, dtype=torch.float64)
        expected = torch.as_tensor(expected).to("cpu", torch.float64)
    elif not isinstance(found, torch.Tensor):
        if ours:
            return False
        found = torch.from_dlpack(found)
    if found.shape != expected.shape or (ours and found.dtype != expected.dtype):
        return False
    if not row.rtol:
        return torch.equal(found.to(expected.dtype), expected)
    return bool(((found - expected).abs() <= expected.new_tensor(row.rtol) * expected.abs()).all())


def _fault(row: Row, call: Call, expected: Any, *, ours: bool) -> str | Exception | None:
    try:
        return None if agrees(row, call(), expected, ours=ours) else "wrong result"
    except Exception as error:
        # The traceback would keep the failed call's tensors alive.
        return error.with_traceback(None)


def _our_calls(row: Row, operands: list[Any], expected: Any, result: Result) -> Calls:
    import torch

    calls = {(ALLOCATING, 0): partial(row.function(torch), *operands)}
    checks = dict(calls)
    if row.takes_out:
        out = torch.empty_like(expected)
        calls[OUT, 0] = with_out = partial(calls[ALLOCATING, 0], out=out)
        # Every element starts wrong.
        checks[OUT, 0] = lambda: (out.copy_(expected == 0), with_out(), out)[-1]
    for key, check in checks.items():
        # The second call is a warm one, which takes another route.
        faults = (_fault(row, check, expected, ours=True) for _ in range(2))
        if fault := next(filter(None, faults), None):
            result.drop(key[0], FAILED, fault)
            del calls[key]
    return calls


def _peer_calls(row: Row, operands: list[Any], expected: Any, result: Result, name: str) -> Calls:
    module, forms = PEERS[name]
    if find_spec(module) is None:
        result.absent[name] = MISSING
        return {}
    try:
        calls = [partial(_read, each) if row.on_host else each for each in forms(row, operands)]
        faults = [_fault(row, call, expected, ours=False) for call in calls]
    except Exception as error:
        calls, faults = [], [error]
    if all(faults):
        result.drop(name, NOT_APPLICABLE, faults[0] or "")
    return {(name, n): call for n, call in enumerate(calls) if not faults[n]}


def _read(call: Call) -> Any:
    """Where our call gives Python values, a peer must wait for its own too."""
    found = call()
    return found if isinstance(found, bool) else found.tolist()


def _eager(row: Row, operands: list[Any]) -> Iterator[Call]:
    import torch

    yield partial(written_for(torch, row.formula), *operands)


def _compiled(row: Row, operands: list[Any]) -> Iterator[Call]:
    import torch

    # Past a few compilations of the same code, torch would give up on it.
    torch.compiler.reset()
    yield partial(torch.compile(written_for(torch, row.formula), dynamic=False), *operands)


def _cupy(row: Row, operands: list[Any]) -> Iterator[Call]:
    import cupy

    # Views of torch's memory. Both libraries launch on the default stream.
    arrays = [cupy.from_dlpack(x) if hasattr(x, "__dlpack__") else x for x in operands]
    function = written_for(cupy, row.formula)
    yield partial(function, *arrays)
    if row.takes_out:
        yield partial(cupy.fuse(kernel_name="fused")(function), *arrays)


# Each has its module, and its ways to compute a row. The fastest right one counts.
PEERS: dict[str, tuple[str, Callable[[Row, list[Any]], Iterator[Call]]]] = {
    EAGER: ("torch", _eager),
    "torch.compile": ("torch", _compiled),
    "CuPy": ("cupy", _cupy),
}
