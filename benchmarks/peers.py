"""The other libraries on the CPU, each on all cores and its own tensors, allocating its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contest import Case, Peer
from benchmarks.machine import CORES
from benchmarks.results import NUMPY, Settings
from benchmarks.rows import Row
from benchmarks.timing import Call

_TORCH_NAMES = {"equal": "eq", "array_equal": "equal"}

_CLOSE = "(abs(a - b) <= c + d * abs(b)) & isfinite(b) | (a == b)"
_SHARED = "(maximum(minimum(c, g) - maximum(a, e), 0) * maximum(minimum(d, h) - maximum(b, f), 0))"
_QUERY6 = "(a >= d) & (a < e) & (b >= f) & (b <= g) & (c < h)"
# The operands are a, b, c and so on. NumPy does the reductions: numexpr's own use one thread.
_NUMEXPR: dict[str, tuple[str, Callable[[np.ndarray], Any] | None]] = {
    "less_equal": ("a <= b", None),
    "greater": ("a > b", None),
    "equal": ("a == b", None),
    "add": ("a + b", None),
    "isclose": (_CLOSE, None),
    "allclose": (_CLOSE, np.all),
    "array_equal": ("a == b", np.all),
    "count_in_range": ("(a >= b) & (a < c)", np.count_nonzero),
    "pixels_in_range": ("(a >= b) & (a <= c)", lambda m: m[..., 0] & m[..., 1] & m[..., 2]),
    "query6": (_QUERY6, None),
    "query6_bits": (_QUERY6, partial(np.packbits, bitorder="little")),
    "overlaps": (f"{_SHARED} / ((c - a) * (d - b) + (g - e) * (h - f) - {_SHARED}) > i", None),
    "attention": ("(b <= a) & (b > a - d) & (b < c)", None),
}


def _torch_function(row: Row) -> Callable[..., Any]:
    """Return the row as a function of torch tensors."""
    import torch

    name = _TORCH_NAMES.get(row.operation)
    return getattr(torch, name) if name else row.written_for(torch)


def _numpy(case: Case) -> Iterator[Call]:
    yield partial(case.row.written_for(np), *case.operands)


def _torch(case: Case) -> Iterator[Call]:
    import torch

    def view(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        if x.dtype.name == "bfloat16":
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x)

    torch.set_num_threads(CORES)
    yield partial(_torch_function(case.row), *map(view, case.operands))


def _jax(case: Case) -> Iterator[Call]:
    import jax

    jax.config.update("jax_platforms", "cpu")
    # A JAX array has no strides: it gets the memory as it lies, and transposes under jit.
    flips = [getattr(operand, "transposed", False) for operand in case.row.operands]
    operands = [
        jax.device_put(aligned(x.T if flip else x))
        for x, flip in zip(case.operands, flips, strict=True)
    ]
    formula = case.row.written_for(jax.numpy)

    def compute(*arrays: Any) -> Any:
        return formula(*(x.T if flip else x for x, flip in zip(arrays, flips, strict=True)))

    compiled = jax.jit(compute)
    yield lambda: compiled(*operands).block_until_ready()


def aligned(x: Any) -> Any:
    """Copy to memory that JAX adopts as it is, so that it has huge pages as the others do."""
    if not isinstance(x, np.ndarray):
        return x
    raw = np.empty(x.nbytes + 64, np.uint8)
    aligned = raw[-raw.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    aligned[...] = x
    return aligned


def _narrow_operands(case: Case) -> list[Any]:
    """Give scalars 32 bits: numexpr and Numba would widen the data, and get other answers."""
    tolerances = [1e-8, 1e-5] if case.row.operation in ("isclose", "allclose") else []
    narrow = {float: np.float32, int: np.int32}
    return [narrow.get(type(x), np.asarray)(x) for x in (*case.operands, *tolerances)]


def _numexpr(case: Case) -> Iterator[Call]:
    import numexpr

    numexpr.set_num_threads(min(CORES, numexpr.MAX_THREADS))
    expression, finish = _NUMEXPR[case.row.operation]
    operands = list(map(np.asarray, _narrow_operands(case)))
    types = map(numexpr.necompiler.getType, operands)
    # Compiled once, which spares each call the parsing and lookups of `evaluate`.
    program = numexpr.NumExpr(expression, list(zip("abcdefghi", types, strict=False)))
    call = partial(program, *operands, out=None, order="K", casting="safe", ex_uses_vml=False)
    yield (lambda: finish(call())) if finish else call


def _numba(case: Case) -> Iterator[Call]:
    from benchmarks import numba_loops

    if case.row.loop:
        loop = partial(getattr(numba_loops, case.row.loop), *_narrow_operands(case))
        # NumPy asks for huge pages, and Numba's own allocator does not.
        yield (lambda: loop(np.empty_like(case.expected))) if np.ndim(case.expected) else loop


PEERS = {
    NUMPY: Peer("numpy", _numpy),
    "torch": Peer("torch", _torch),
    "JAX": Peer("jax", _jax),
    "numexpr": Peer("numexpr", _numexpr),
    "Numba": Peer("numba", _numba),
}


def chosen(settings: Settings, *names: str) -> dict[str, Peer]:
    """Return NumPy, and those of the named peers (by default all) that the run asks for."""
    return {name: PEERS[name] for name in (NUMPY, *filter(settings.wants_peer, names or PEERS))}
