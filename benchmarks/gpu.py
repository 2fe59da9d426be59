"""The gpu group: the same rows on torch CUDA tensors, beside torch, torch.compile and CuPy."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.bandwidth import Probe
from benchmarks.contest import Case, Peer, measure
from benchmarks.operands import MI, Array
from benchmarks.peers import bind, torch_function
from benchmarks.results import ALLOCATING, FAILED, Goal, Group, Result, Settings, ratio
from benchmarks.rows import COMPARISONS, DIFFS, FUSED, SMALL_CALL, Row
from benchmarks.throughput import beats_every_peer
from benchmarks.timing import Call

ELEMENTS = 256 * MI
_COPY_BYTES = 2**30
_SECONDS = 1.0
_EAGER = "torch"
# The torch functions for these return a Python value, which torch.compile cannot trace.
_TRACEABLE: dict[str, Callable[..., Any]] = {
    "allclose": lambda a, b: a.isclose(b).all(),
    "array_equal": lambda a, b: (a == b).all(),
}


def calls(scale: float = 1.0) -> Iterator[Row]:
    """Yield the rows, with no data and no need of torch, so that kernels can be built ahead.

    `row.ours` is called on `row.operands`, and also with `out=` if `row.takes_out`. An operand is
    a Python scalar, or an `Array` with `shape`, `dtype` and `strides`.
    """
    for row in COMPARISONS + FUSED + DIFFS:
        # The rows that fit in a CPU's cache differ from another only in size.
        if math.prod(row.shape) > MI:
            yield row.scaled(scale * ELEMENTS / math.prod(row.shape))
    yield SMALL_CALL


def run(settings: Settings) -> Group:
    peers = {
        name: peer for name, peer in PEERS.items() if name == _EAGER or settings.wants_peer(name)
    }
    group = Group("gpu", list(peers), [])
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

    # A rehearsal is 256 times smaller.
    scale = settings.scale if on_gpu else settings.scale / 256
    source = torch.randint(
        256,
        (_COPY_BYTES if on_gpu else _COPY_BYTES // 256,),
        dtype=torch.uint8,
        device=settings.device,
    )
    probe = Probe(partial(torch.empty_like(source).copy_, source), 2 * source.numel())
    for row in calls(scale):
        if settings.wants_row(row.name):
            try:
                result = _measure(row, peers, probe, settings)
            except Exception as error:
                # Running out of memory on one row should not cost the figures of the others.
                result = Result(row.name)
                result.drop(ALLOCATING, FAILED, error)
            group.results.append(result)
            gc.collect()
    return group


def _measure(row: Row, peers: dict[str, Peer], probe: Probe, settings: Settings) -> Result:
    import torch

    clock = timing.wall_clock
    if settings.device == "cuda":
        torch.cuda.empty_cache()
        clock = _launch_clock if row is SMALL_CALL else _event_clock
    case = _upload(Case.on_host(row, widen=True), settings.device)
    result = measure(case, peers, settings.seconds or _SECONDS, probe, clock=clock)
    result.goals.insert(0, beats_every_peer(result))
    if row.limit_goal:
        result.goals.append(Goal("of copy bandwidth", ratio(result.limit, result.ours), 0.9))
    if any(row.title == fused.title for fused in FUSED):
        result.goals.append(Goal("x eager torch", result.speedup(_EAGER), 3.0))
    return result


def _upload(case: Case, device: str) -> Case:
    import torch

    def put(x: Any, array: Array | None = None) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        tensor = torch.from_numpy(x)
        if array is None:
            return tensor.to(device)
        kind = getattr(torch, array.dtype)
        return torch.empty_strided(x.shape, array.strides, dtype=kind, device=device).copy_(tensor)

    arrays = [x if isinstance(x, Array) else None for x in case.row.operands]
    return replace(
        case,
        row=replace(case.row, ours=_to_python(case, case.row.ours)),
        operands=list(map(put, case.operands, arrays)),
        out=put(case.out),
        wrong=put(case.wrong),
        matching=case.matching and list(map(put, case.matching, arrays)),
    )


def _to_python(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """Time a count or a verdict up to the Python value, so that every contender waits for it."""
    if np.ndim(case.expected):
        return function

    def call(*operands: Any) -> Any:
        value = function(*operands)
        return value.item() if hasattr(value, "item") else value

    return call


def _event_clock(call: Call, repeats: int) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Keeps the device busy while the first timed call is launched.
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _launch_clock(call: Call, repeats: int) -> float:
    import torch

    torch.cuda.synchronize()
    return timing.wall_clock(call, repeats)


def _eager(case: Case) -> Iterator[Call]:
    yield bind(case.row, _to_python(case, torch_function(case.row)), case.operands, case.out)


def _compiled(case: Case) -> Iterator[Call]:
    import torch

    if case.row.reference:  # An assertion cannot be compiled.
        return
    function = _TRACEABLE.get(case.row.operation) or torch_function(case.row)
    # Past a few compilations of the same code, torch would give up on it.
    torch.compiler.reset()
    compiled = torch.compile(lambda *operands: function(*operands), fullgraph=True, dynamic=False)
    # Its allocator reuses the last result's memory, where `out=` could cost it a copy.
    yield partial(_to_python(case, compiled), *case.operands)


def _cupy(case: Case) -> Iterator[Call]:
    import cupy

    if case.row.reference:  # Its assertions copy both arrays to the host and call NumPy's.
        return
    cupy.get_default_memory_pool().free_all_blocks()
    # Views of torch's memory. Both libraries launch on the default stream, where the events are.
    *operands, out = (
        cupy.from_dlpack(x) if hasattr(x, "__dlpack__") else x for x in (*case.operands, case.out)
    )
    function = case.row.written_for(cupy)
    yield bind(case.row, _to_python(case, function), operands, out)
    if callable(case.row.formula):
        fused = cupy.fuse(kernel_name=case.row.operation)(lambda *arrays: function(*arrays))
        yield partial(_to_python(case, fused), *operands)


PEERS = {
    _EAGER: Peer("torch", _eager),
    "torch.compile": Peer("torch", _compiled),
    "CuPy": Peer("cupy", _cupy),
}
