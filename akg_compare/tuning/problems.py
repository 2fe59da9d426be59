"""The inputs that candidates are tried on: the real sizes for time, ragged ones for answers."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm

from akg_compare import dtypes
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import Form
from akg_compare.plan.layout import Access, dense_strides
from akg_compare.plan.steps import Step

_SECONDS_A_TIMING = 0.08
# A prime number of elements, so that the repeats line up with no tile.
_SAMPLE = 251
# NumPy's large arrays start this far past a page, and alignment changes timings.
_PAGE, _MISALIGNMENT = 4096, 16
# The last two extents. Between them they end inside the first and a later tile of every schedule.
_RAGGED = ((3, 5), (37, 8209), (2053, 67))
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.1, math.inf, -math.inf, math.nan, 1e-45, 5e-324, 65504.0, 1e300)


class Problem(NamedTuple):
    """`numbers` and `samples` are the arguments of `trial.c`.

    A result is a slice of the samples, the bytes in a number, and the largest that is not a NaN.
    """

    numbers: np.ndarray[Any, Any]
    samples: np.ndarray[Any, Any]
    results: list[tuple[slice, int, int]]


def problems(step: Step, scalars: Sequence[float]) -> list[Problem]:
    """Return the problem to time, then those to check."""
    rank, short_axis, _ = step.loops.layout
    made = [_problem(step, step.loops.extents(step.work.shape), scalars, is_timed=True)]
    for rows, columns in _RAGGED:
        last = [rows * columns // short_axis, short_axis] if short_axis else [rows, columns]
        ragged = [*[1] * rank, 2, *last][-rank:] if rank > 1 else [rows * columns]
        made.append(_problem(step, ragged, scalars, is_timed=False))
    return made


def solve(tasks: Sequence[Problem], module: Any, device: Any) -> list[float]:
    """Return a candidate's seconds on the first problem, and a checksum for each of the others."""
    figures = []
    for task in tasks:
        numbers, samples = (tvm.runtime.tensor(each, device) for each in task[:2])
        module["trial"](numbers, samples)
        status, is_timed, nanoseconds = numbers.numpy()[:3].tolist()
        if status:
            raise RuntimeError(f"the candidate failed with status {status}")
        figures.append(nanoseconds / 1e9 if is_timed else _checksum(samples.numpy(), task.results))
    return figures


def _checksum(samples: np.ndarray[Any, Any], results: Sequence[tuple[slice, int, int]]) -> float:
    checksum = 0
    for where, size, largest in results:
        values = samples[where].view(f"u{size}").copy()
        # Which NaN comes out depends on the order of an instruction's operands.
        values[values << 1 >> 1 > largest] = np.iinfo(values.dtype).max
        checksum = zlib.crc32(values.tobytes(), checksum)
    # A runner returns float32 figures.
    return float(checksum % 2**24)


def _problem(
    step: Step, extents: Sequence[int], scalars: Sequence[float], is_timed: bool
) -> Problem:
    work, elements, rng = step.work, math.prod(extents), np.random.default_rng(0)
    (terms, sinks), rows = work.expression, dict(work.reductions)
    types = [term.dtype for term in terms if term.op is Op.INPUT] + [sink.dtype for sink in sinks]
    table, free_strides, samples, results, sizes = [], [], [], [], []
    arena = sample_at = 0
    arrays = work.inputs + work.outputs
    for array, dtype, access in zip(arrays, types, step.loops.layout.accesses, strict=True):
        width, unit = dtypes.width(dtype), dtypes.itemsize(part := dtypes.part_of(dtype))
        is_index = array in rows and rows[array].form is not Form.TOTALS
        strides = _strides(access, extents, width, is_index)
        free_strides += [s for axis, s in enumerate(strides) if access.strides[axis] is None]
        reaches = [(n - 1) * stride for n, stride in zip(extents, strides, strict=True)]
        span = sum(map(abs, reaches)) + width
        count = rows[array].shape((elements,), (), False)[0] if is_index else span
        held = min(count, _SAMPLE * width) if is_timed else count
        sample = _values(part, held, None if is_timed else rng).view(np.uint8)
        first = -sum(reach for reach in reaches if reach < 0) * unit
        table += [arena + _MISALIGNMENT, count * unit, first, sample_at, sample.size]
        if array in work.outputs:
            largest = dtypes.bits_of(math.inf, part) if dtypes.is_inexact(dtype) else 256**unit - 1
            results.append((slice(sample_at, sample_at + sample.size), unit, largest))
            sizes.append(count)
        samples.append(sample)
        arena += (count * unit // _PAGE + 2) * _PAGE
        sample_at += sample.size
    kinds = ("float64" if type(n) is float else "uint64" if n > 0 else "int64" for n in scalars)
    bits = list(map(dtypes.bits_of, scalars, kinds))
    traffic = step.traffic * elements // step.elements
    # The last two are the GPU and its stream.
    frame = [*[0] * len(types), *sizes, *bits, *extents, *free_strides, elements, traffic, 0, 0]
    header = [0, int(is_timed * _SECONDS_A_TIMING * 1e9), 0, arena, len(types), len(frame)]
    return Problem(np.array([*header, *table, *frame], np.int64), np.concatenate(samples), results)


def _strides(access: Access, extents: Sequence[int], width: int, is_index: bool) -> list[int]:
    """Keep the strides that are compiled in, and lay the other axes outside those."""
    if is_index:
        dense = dense_strides(extents, range(len(extents)))
        return [dense[axis] if s is None else s for axis, s in enumerate(access.strides)]
    strides = [fixed or 0 for fixed in access.strides]
    step = max(width, *(abs(stride) * n for stride, n in zip(strides, extents, strict=True)))
    for axis in reversed(range(len(extents))):
        if access.strides[axis] is None:
            strides[axis], step = step, step * extents[axis]
    return strides


def _values(dtype: str, count: int, rng: np.random.Generator | None) -> np.ndarray[Any, Any]:
    """Return special values at random. With no `rng`, ordinary ones that are the same in every
    operand, so that a test of equality cannot stop early."""
    if rng is None:
        return (np.arange(count) % 100 + 1).astype(dtypes.to_numpy(dtype))
    if dtype in dtypes.INTEGERS:
        low, high = dtypes.integer_range(dtype)
        return rng.choice(np.array([low, low + 1, 0, 1, 2, high - 1, high], dtype), count)
    with np.errstate(all="ignore"):
        return rng.choice(np.array(_SPECIAL).astype(dtypes.to_numpy(dtype)), count)
