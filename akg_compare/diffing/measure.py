"""`diff`: runs the one-pass kernel on two tensors and reads its figures into a report."""

import dataclasses
import numbers
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.diffing import columns
from akg_compare.diffing.report import DiffReport, Index, merge_reports
from akg_compare.dispatch import pieces
from akg_compare.dispatch.function import Function, Results
from akg_compare.errors import DTypeError, OptionError, ShapeError
from akg_compare.forks import no_fork
from akg_compare.interop import dlpack, kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import frames, labels, reading
from akg_compare.interop.columns.column import Column
from akg_compare.interop.columns.frames import is_frame
from akg_compare.interop.session import read
from akg_compare.ir import differences
from akg_compare.ir.nodes import Node

# rtol and atol, as `torch.testing.assert_close` has them. Any other dtype must match exactly.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}


class _Figures(Function):
    """Its one option is `equal_nan`."""

    def names(self, options: Any, count: int) -> Sequence[str]:
        return ("actual", "expected", "rtol", "atol")

    def trace(self, options: Any, operands: list[Node], shapes: Any) -> Results:
        actual, expected, rtol, atol = operands
        return Results(differences.figures(actual, expected, rtol, atol, bool(options)), True)


figures = _Figures()


def diff(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> DiffReport:
    """Measure, in one pass, how two tensors of one shape and any two dtypes differ.

    A pair matches when `abs(actual - expected) <= atol + rtol * abs(expected)`, worked out in
    float64, or exactly for two integers. A tolerance left at None is the looser of the two
    dtypes' defaults.

    >>> report = ac.diff(np.uint8([20, 3]), np.uint8([19, 8]))
    >>> report.mismatches, report.max_abs, report.max_abs_index
    (2, 5, (1,))
    """
    labels.check({"actual": actual, "expected": expected}.items())
    if any(is_frame(each) and not frames.is_one_array(each) for each in (actual, expected)):
        shape = _common_shape(
            *(n if hasattr(n, "shape") else np.asarray(n) for n in (actual, expected))
        )
        pairs = frames.by_column((actual, expected), frames.unlabelled_columns)
        reports = (diff(one, other, rtol, atol, equal_nan) for one, other in pairs)
        return merge_reports(shape, (((0, n), _as_column(each)) for n, each in enumerate(reports)))
    actual, expected = _tensor(actual, "actual"), _tensor(expected, "expected")
    shape, pair = _common_shape(actual, expected), (actual, expected)
    rich = [each for each in pair if isinstance(each, Column)]
    if any(each.chunks[1:] for each in rich) and (bounds := pieces.bounds_of(rich)):
        reports = (
            diff(_cut(actual, *n), _cut(expected, *n), rtol, atol, equal_nan) for n in bounds
        )
        return merge_reports(shape, zip((each[:1] for each in bounds), reports, strict=True))
    types = columns.dtype_name(actual, "actual"), columns.dtype_name(expected, "expected")
    rtol, atol = columns.tolerances(pair, rtol, atol)
    defaults = (_TOLERANCES.get(dtypes.part_of(each), (0.0, 0.0)) for each in types)
    rtol, atol = map(_tolerance, ("rtol", "atol"), (rtol, atol), map(max, *defaults))
    if not rich and kinds.place_of(actual, expected) is Place.DASK:
        with no_fork:
            from akg_compare.diffing import on_dask
        return on_dask.diff(diff, actual, expected, rtol, atol, bool(equal_nan))

    nulls = nats = 0
    if rich:
        *results, nulls, nats = columns.figures(actual, expected, rtol, atol, bool(equal_nan))
    else:
        results = figures.call(True if equal_nan else None, None, actual, expected, rtol, atol)
    nulls, nats = int(nulls), int(nats)
    found = differences.Figures(*map(read, results))
    # A largest error of 0 leaves no record, and the first finite pair has it.
    abs_index = _index(found.huge, found.absolute, found.finite, shape=shape)
    rel_index = _index(found.relative, found.finite, shape=shape)
    bits = struct.pack("2Q", found.absolute[0], found.relative[0])
    max_abs, max_rel = struct.unpack("2d", bits)
    max_ulp = found.ulp
    if not any(map(dtypes.is_inexact, types)):
        max_ulp = max_abs = 2**64 + found.huge[0] - 1 if found.huge[0] else found.absolute[0]

    abs_values, rel_values = (
        None if index is None else (_at(actual, index), _at(expected, index))
        for index in (abs_index, rel_index)
    )
    return DiffReport(
        shape=shape,
        actual_dtype=types[0],
        expected_dtype=types[1],
        rtol=rtol,
        atol=atol,
        equal_nan=bool(equal_nan),
        mismatches=found.mismatches + nulls + nats,
        null_mismatches=nulls,
        nan_mismatches=found.nan_mismatches + nats,
        inf_mismatches=found.non_finite_mismatches - found.nan_mismatches,
        unequal=found.unequal + nulls + nats,
        max_abs=max_abs,
        max_abs_index=abs_index,
        max_abs_values=abs_values,
        max_rel=max_rel,
        max_rel_index=rel_index,
        max_rel_values=rel_values,
        max_ulp=max_ulp,
    )


def _common_shape(actual: Any, expected: Any) -> Index:
    if (shape := tuple(actual.shape)) != tuple(expected.shape):
        cause = f"actual has shape {shape} and expected has shape {tuple(expected.shape)}"
        raise ShapeError(f"{cause}; diff does not broadcast, so reshape one or use np.broadcast_to")
    return shape


def _as_column(report: DiffReport) -> DiffReport:
    by_abs, by_rel = (at and (*at, 0) for at in (report.max_abs_index, report.max_rel_index))
    return dataclasses.replace(report, max_abs_index=by_abs, max_rel_index=by_rel)


def _cut(value: Any, start: int, stop: int) -> Any:
    is_rich = isinstance(value, Column)
    return Column([value.cut(start, stop)], value.meaning) if is_rich else value[start:stop]


def _at(value: Any, index: Index) -> Any:
    return value.at(index) if isinstance(value, Column) else read(value, index)


def _tensor(value: Any, name: str) -> Any:
    if isinstance(value := reading.read(value, name), Column):
        return value
    value = kinds.adapter_of(value).readable(value, name)
    if type(value) is not np.ndarray and kinds.place_of(value) is Place.TRACED:
        raise DTypeError(f"{name} is traced, and a graph cannot hold a report; call diff outside")
    if type(value) is not np.ndarray and kinds.place_of(value) in (Place.GPU, Place.DASK):
        return value if hasattr(value, "dtype") else dlpack.Described(value, name)
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise DTypeError(f"{name} does not fit 64 bits; pass it as a float")
    return np.asarray(kinds.take(value, name))


def _tolerance(name: str, given: Any, default: float) -> float:
    if given is None:
        return default
    if not isinstance(given, numbers.Real) or not float(given) >= 0:
        raise OptionError(f"{name} is {given!r}; give zero or a positive number, or None")
    return float(given)


def _index(*records: Sequence[int], shape: Index) -> Index | None:
    """Return the index in the first of these results of `_argmax` that found anything."""
    flat = next((flat for key, flat, _ in records if key), None)
    if flat is None:
        return None
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
