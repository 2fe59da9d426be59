"""`diff`: runs the one-pass kernel on two tensors and reads its figures into a report."""

import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import (
    Array,
    Place,
    are_plain_on_gpu,
    frames,
    labels,
    place_of,
    plain_array,
    read,
    read_all,
    tuned_as,
)
from akg_compare.verify.formats import fnuz
from akg_compare.verify.tensors import blockwise, fast_paths, fnuz_steps
from akg_compare.verify.tensors.differences import Figures, Sums
from akg_compare.verify.tensors.locating import locate
from akg_compare.verify.tensors.moments import Moments
from akg_compare.verify.tensors.on_gpu import Survey
from akg_compare.verify.tensors.operands import (
    Operands,
    Stored,
    Tolerance,
    common_shape,
    tensor,
    unravel,
)
from akg_compare.verify.tensors.report import Cap, DiffReport, Index, merge_reports, report_of

_FIGURES = len(Figures._fields)
_INEXACT = {*dtypes.FLOATS, *dtypes.COMPLEX, *dtypes.FNUZ}
_WIDE = {"float64", "complex128"}
Part = tuple[Index, DiffReport]


def diff(
    actual: Array,
    expected: Array,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> DiffReport:
    """Measure, in one pass, how two tensors of one shape and any two dtypes differ.

    A pair matches when `abs(actual - expected) <= atol + rtol * abs(expected)`, worked out in
    float64, or exactly for two integers. A tolerance left at None is the looser of the two
    dtypes' defaults, and such an `atol` is at most 1% of the largest magnitude in `expected`.
    With `equal_nan`, NaN matches NaN.

    The tensors may be of different libraries, on the CPU, on a GPU or in Dask. They do not
    broadcast: unequal shapes raise `ShapeError`. The result is a `DiffReport`.

    >>> report = ac.diff(np.uint8([20, 3]), np.uint8([19, 8]))
    >>> report.mismatches, report.max_abs, report.max_abs_index, report.bias
    (2, 5, (1,), -2.0)
    """
    report = measure(actual, expected, (rtol, atol, equal_nan))
    return capped(report, lambda lower: measure(actual, expected, (rtol, lower, equal_nan)))


tuned_as(diff, fast_paths.usual_kernel)


def capped(report: DiffReport, again: Callable[[float], DiffReport]) -> DiffReport:
    """Apply the cap on the default `atol` to a whole tensor. `again` measures it with another."""
    if not report._peak or (atol := report._peak / 100) >= report.atol:
        return report
    own = again(atol) if report.max_abs > atol else report
    cap = Cap(report.atol, own.mismatches - report.mismatches)
    return dataclasses.replace(own, atol=atol, _peak=0.0, _cap=cap)


def measure(
    actual: Array, expected: Array, tolerance: Tolerance, stored: Stored = ()
) -> DiffReport:
    """Report on a tensor or a block, before the cap. `stored` has the dtypes that were decoded."""
    if (one := plain_array(actual)) is not None and (other := plain_array(expected)) is not None:
        shape = common_shape(one, other)
        return _report(Operands.of(one, other, tolerance, stored), shape)
    if are_plain_on_gpu(actual, expected):
        shape = common_shape(actual, expected)
        return _report(Operands.of(actual, expected, tolerance, stored), shape, True)
    labels.require_same(actual, expected)
    if any(frames.is_frame(n) and not frames.is_one_array(n) for n in (actual, expected)):
        return _by_column(actual, expected, tolerance)
    stored = stored or (fnuz.name_of(actual), fnuz.name_of(expected))
    actual, expected = tensor(actual, "actual"), tensor(expected, "expected")
    shape = common_shape(actual, expected)
    pair = Operands.of(actual, expected, tolerance, stored)
    # The blocks take the tolerances as numbers.
    own = pair.rtol, None if pair.has_default_atol else pair.atol, pair.equal_nan
    if parts := blockwise.fold(
        functools.partial(_part, own, stored), operator.add, actual, expected
    ):
        return merge_reports(shape, parts) if parts[1:] else parts[0][1]
    return _report(pair, shape, not pair.is_annotated and place_of(actual, expected) is Place.GPU)


def _part(tolerance: Tolerance, stored: Stored, start: Index, *pair: Array) -> list[Part]:
    return [(start, measure(pair[0], pair[1], tolerance, stored))]


def _by_column(actual: Array, expected: Array, tolerance: Tolerance) -> DiffReport:
    shape = common_shape(*(n if hasattr(n, "shape") else np.asarray(n) for n in (actual, expected)))
    pairs = enumerate(frames.by_column((actual, expected), frames.unlabelled_columns))
    # Each column has its own dtype, and so its own tolerance.
    report = merge_reports(
        shape, (((0, n), diff(one, other, *tolerance)) for n, (one, other) in pairs)
    )
    return dataclasses.replace(report, _peak=0.0)


def _report(pair: Operands, shape: Index, on_gpu: bool = False) -> DiffReport:
    nats = nulls = 0
    survey = Survey(pair, shape) if on_gpu and shape and 0 not in shape else None
    if not (both := (survey.figures, survey.sums) if survey else fast_paths.results_of(pair)):
        results = _values(pair.run("figures"), on_gpu)
        if pair.is_annotated:
            nats, nulls = results.pop(), results.pop()
        both = Figures(*results[:_FIGURES]), Sums(*results[_FIGURES:])
    found, moments = both[0], Moments(both[1])
    # `_argmax` finds nothing if the largest error is 0; then take the first finite pair.
    abs_index = _index(found.huge, found.absolute, found.finite, shape=shape)
    rel_index = _index(found.relative, found.finite, shape=shape)
    bits = struct.pack("2Q", found.absolute[0], found.relative[0])
    max_abs, max_rel = struct.unpack("2d", bits)
    max_ulp = found.ulp
    if _INEXACT.isdisjoint(pair.dtypes):
        max_ulp = max_abs = 2**64 + found.huge[0] - 1 if found.huge[0] else found.absolute[0]
    elif found.unequal and (narrow := fnuz_steps.narrower(pair.dtypes)):
        max_ulp = fnuz_steps.max_ulp(*pair[:2], narrow)
    if not _WIDE.isdisjoint(pair.dtypes) and any(exponents := moments.safe_exponents(max_abs > 0)):
        moments = Moments(Sums(*_values(pair.scaled_sums(exponents), on_gpu)), exponents)

    mismatches, not_finite = found.mismatches + nulls + nats, found.non_finite_mismatches
    at = survey.at if survey else pair.at
    fields = dict(
        shape=shape,
        actual_dtype=pair.dtypes[0],
        expected_dtype=pair.dtypes[1],
        rtol=pair.rtol,
        atol=pair.atol,
        equal_nan=pair.equal_nan,
        mismatches=mismatches,
        null_mismatches=nulls,
        nan_mismatches=found.nan_mismatches + nats,
        inf_mismatches=not_finite - found.nan_mismatches,
        unequal=found.unequal + nulls + nats,
        max_abs=max_abs,
        max_abs_index=abs_index,
        max_abs_values=None if abs_index is None else at(abs_index),
        max_rel=max_rel,
        max_rel_index=rel_index,
        max_rel_values=None if rel_index is None else at(rel_index),
        max_ulp=max_ulp,
        _peak=pair.magnitude(found.peak) if pair.has_default_atol else 0.0,
        **moments.fields(),
    )
    if mismatches:
        largest = None if not_finite + nulls + nats else abs_index
        first, ranges, key, worst = (
            survey.locate(mismatches, largest) if survey else locate(pair, mismatches, largest)
        )
        fields["first_mismatches"] = tuple([(index, *at(index)) for index in first])
        fields.update(worst_index=worst, worst_values=at(worst), _worst_key=key)
        fields["mismatch_ranges"] = ranges
    return report_of(fields)


def _values(results: Sequence[Array], on_gpu: bool) -> list[Any]:
    return read_all(results) if on_gpu else [*map(read, results)]


def _index(*records: Sequence[int], shape: Index) -> Index | None:
    """Return the index in the first of these results of `_argmax` that found anything."""
    for record in records:
        if record[0]:
            return unravel(record[1], shape)
    return None
