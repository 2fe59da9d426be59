"""`diff`: runs the one-pass kernel on two tensors and reads its figures into a report."""

import dataclasses
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import (
    Array,
    Column,
    Place,
    are_plain_on_gpu,
    frames,
    in_ticks,
    labels,
    place_of,
    plain_array,
    read,
    read_all,
    tuned_as,
)
from akg_compare.errors import LabelError, OptionError, ShapeError
from akg_compare.verify.formats import fnuz
from akg_compare.verify.tensors import blockwise, fast_paths, fnuz_steps, slices
from akg_compare.verify.tensors.baseline import MAX_TIMES, RMSE_TIMES, Baseline
from akg_compare.verify.tensors.differences import Figures, Sums
from akg_compare.verify.tensors.extras import fits
from akg_compare.verify.tensors.locating import locate
from akg_compare.verify.tensors.moments import Moments, safe_exponent
from akg_compare.verify.tensors.on_gpu import Survey
from akg_compare.verify.tensors.operands import (
    Operands,
    Stored,
    Tolerance,
    common_shape,
    extras_of,
    mask_of,
    require_fit,
    tensor,
    unravel,
)
from akg_compare.verify.tensors.operands import tolerance as checked
from akg_compare.verify.tensors.profiles import with_pattern
from akg_compare.verify.tensors.regions import Ranges
from akg_compare.verify.tensors.report import (
    Cap,
    DiffReport,
    Index,
    baseline_fields,
    merge_reports,
    report_of,
)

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
    *,
    baseline: Array = None,
    where: Array = None,
) -> DiffReport:
    """Measure, in one pass, how two tensors of one shape and any two dtypes differ.

    A pair matches when `abs(actual - expected) <= atol + rtol * abs(expected)`, worked out in
    float64, or exactly for two integers. A tolerance left at None is the looser of the two
    dtypes' defaults, and such an `atol` is at most 1% of the largest magnitude in `expected`.
    With `equal_nan`, NaN matches NaN.

    `baseline` is the same computation in the same precision, known to be right. `actual` then
    passes if its RMSE is at most 2 times the baseline's, and its largest error at most 4 times.
    `where` is a mask with the tensors' leading axes; pairs where it is False count in no figure.

    The tensors may be of different libraries, on the CPU, on a GPU or in Dask. They do not
    broadcast: unequal shapes raise `ShapeError`. The result is a `DiffReport`.

    >>> report = ac.diff(np.uint8([20, 3]), np.uint8([19, 8]))
    >>> report.mismatches, report.max_abs, report.max_abs_index, report.bias
    (2, 5, (1,), -2.0)
    """
    report = measure_whole(actual, expected, (rtol, atol, equal_nan), baseline, where)
    if not report.mismatches:
        return report
    return with_pattern(report, lambda: [((), actual, expected, baseline, where)])


def measure_whole(
    actual: Array, expected: Array, tolerance: Tolerance, baseline: Array, where: Array
) -> DiffReport:
    """As `diff`, but with no search for regions."""
    rtol, atol, equal_nan = tolerance
    if baseline is None and where is None:
        report = measure(actual, expected, (rtol, atol, equal_nan))
        return capped(report, lambda lower: measure(actual, expected, (rtol, lower, equal_nan)))
    if where is not None:
        own, shape = (tuple(_shaped(*n).shape) for n in ((where, "where"), (expected, "expected")))
        is_either = fits(own, shape) and fits(own[::-1], shape[::-1])
        if is_either and len(own) < len(shape) and math.prod(own) > 1:
            cause = f"where has shape {own}, which fits the first and the last axes of {shape}"
            raise ShapeError(f"{cause}; add axes of size 1, as in where[..., None] or where[None]")
    run = functools.partial(measure, actual, expected, baseline=baseline, where=where)
    return concluded(run, (rtol, atol, equal_nan), baseline is not None)


tuned_as(diff, fast_paths.usual_kernel)


def concluded(
    run: Callable[[Tolerance], DiffReport], tolerance: Tolerance, has_baseline: bool
) -> DiffReport:
    """Return the verdict on a whole tensor, which `run` measures with the tolerance it is given."""
    rtol, atol, equal_nan = tolerance
    # No bound is known before the baseline has been read, so at first no finite pair fails.
    if has_baseline and (report := run((0.0, math.inf, equal_nan))).by_baseline:
        for name, given in ("rtol", rtol), ("atol", in_ticks(atol, "atol")):
            checked(name, 0.0 if given is None else given)
        largest, rmse = report.baseline_max_abs or 0.0, report.baseline_rmse or 0.0
        if not report.baseline_problems:
            return dataclasses.replace(report, atol=MAX_TIMES * largest)
        # The highest bound that some pair breaks takes in the fewest that are merely rounded.
        bounds = (each for each in (MAX_TIMES * largest, largest) if each < report.max_abs)
        return run((0.0, next(bounds, RMSE_TIMES * rmse), equal_nan))
    return capped(run(tolerance), lambda lower: run((rtol, lower, equal_nan)))


def capped(report: DiffReport, again: Callable[[float], DiffReport]) -> DiffReport:
    """Apply the cap on the default `atol` to a whole tensor. `again` measures it with another."""
    if not report._peak or (atol := report._peak / 100) >= report.atol:
        return report
    own = again(atol) if report.max_abs > atol else report
    cap = Cap(report.atol, own.mismatches - report.mismatches)
    return dataclasses.replace(own, atol=atol, _peak=0.0, _cap=cap)


def measure(
    actual: Array,
    expected: Array,
    tolerance: Tolerance,
    stored: Stored = (),
    *,
    baseline: Array = None,
    where: Array = None,
) -> DiffReport:
    """Report on a tensor or a block, before `concluded`. `stored` has the decoded dtypes."""
    if baseline is None and where is None:
        if (one := plain_array(actual)) is not None and (
            other := plain_array(expected)
        ) is not None:
            shape = common_shape(one, other)
            return _report(Operands.of(one, other, tolerance, stored), shape)
        if are_plain_on_gpu(actual, expected):
            shape = common_shape(actual, expected)
            return _report(Operands.of(actual, expected, tolerance, stored), shape, True)
    labels.require_same(actual, expected)
    for name, extra in ("baseline", baseline), ("where", where):
        try:
            if extra is not None:
                labels.require_same(extra, expected, len(_shaped(extra, name).shape) == 1)
        except LabelError as error:
            raise LabelError(str(error).replace("actual", name)) from None
    if any(
        frames.is_frame(n) and not frames.is_one_array(n)
        for n in (actual, expected, baseline, where)
    ):
        return _by_column(actual, expected, tolerance, baseline, where)
    stored = stored or (fnuz.name_of(actual), fnuz.name_of(expected))
    actual, expected = tensor(actual, "actual"), tensor(expected, "expected")
    shape = common_shape(actual, expected)
    pair = Operands.of(actual, expected, tolerance, stored)
    if baseline is not None or where is not None:
        pair = pair._replace(**extras_of(expected, baseline, where))
    # The blocks take the tolerances as numbers.
    own = pair.rtol, None if pair.has_default_atol else pair.atol, pair.equal_nan
    run = functools.partial(_part, own, stored)
    if parts := blockwise.fold(run, operator.add, actual, expected, **pair.extras):
        return merge_reports(shape, parts) if parts[1:] else parts[0][1]
    is_plain = not (isinstance(actual, Column) or isinstance(expected, Column))
    return _report(pair, shape, is_plain and place_of(actual, expected) is Place.GPU)


def _part(
    tolerance: Tolerance, stored: Stored, start: Index, *pair: Array, **extras: Array
) -> list[Part]:
    return [(start, measure(pair[0], pair[1], tolerance, stored, **extras))]


def _shaped(value: Array, name: str) -> Array:
    return value if hasattr(value, "shape") else tensor(value, name)


def _by_column(
    actual: Array, expected: Array, tolerance: Tolerance, baseline: Array, where: Array
) -> DiffReport:
    shape = common_shape(*(n if hasattr(n, "shape") else np.asarray(n) for n in (actual, expected)))
    named = {"actual": actual, "expected": expected, "baseline": baseline, "where": where}
    shaped = {name: _shaped(each, name) for name, each in named.items() if each is not None}
    require_fit(shape, shaped.get("baseline"), shaped.get("where"))
    split = {name: named[name] for name, each in shaped.items() if each.shape[1:]}
    if where is not None and "where" not in split:
        named["where"] = mask_of(where)
    columns = frames.by_column([*split.values()], frames.unlabelled_columns)
    # Each column has its own dtype, and so its own tolerance and its own baseline.
    reports = (
        measure_whole(**named | dict(zip(split, each, strict=True)), tolerance=tolerance)
        for each in columns
    )
    report = merge_reports(shape, (((0, n), each) for n, each in enumerate(reports)))
    return dataclasses.replace(report, _peak=0.0, _baseline=None)


def _report(pair: Operands, shape: Index, on_gpu: bool = False) -> DiffReport:
    nats = nulls = left_out = 0
    baseline = None
    has_extras = pair.baseline is not None or pair.where is not None
    survey = Survey(pair, shape) if on_gpu and shape and 0 not in shape and not has_extras else None
    both = (survey.figures, survey.sums) if survey else None
    if not has_extras:
        both = both or fast_paths.results_of(pair)
    elif fast_paths.may_be_finite(pair):
        results, baseline, left_out = _run(pair, "finite_figures" + "_on_gpu" * on_gpu, on_gpu)
        if not baseline or math.isfinite(baseline.norm):
            both = fast_paths.if_finite_and_unequal(pair, results, math.prod(shape) - left_out)
    if not both:
        if has_extras:
            results, baseline, left_out = _run(pair, "figures", on_gpu)
        else:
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
        max_ulp = fnuz_steps.max_ulp(*pair[:2], narrow, **pair.extras)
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
        unequal=found.unequal + nulls + nats + (baseline.fills if baseline else 0),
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
    if left_out:
        fields["left_out"] = left_out
    if baseline:
        fields |= baseline_fields(baseline, moments, fields["rmse"])
    if mismatches:
        largest = None if not_finite + nulls + nats else abs_index
        first, ranges, key, worst = (
            survey.locate(mismatches, largest) if survey else locate(pair, mismatches, largest)
        )
        fields["first_mismatches"] = tuple([(index, *at(index)) for index in first])
        fields.update(worst_index=worst, worst_values=at(worst), _worst_key=key)
        fields["mismatch_ranges"] = ranges
    if mismatches > 7 and shape[1:] and abs_index and max_abs and not any(moments.exponents):
        sums_of = functools.partial(_sums_within, pair, on_gpu)
        fields["worst_slice"] = slices.worst_slice(shape, moments.sums, abs_index, max_abs, sums_of)
    return report_of(fields)


def _sums_within(pair: Operands, on_gpu: bool, boxes: list[Ranges]) -> list[Sums[Any]]:
    if not (boxes and pair.can_be_cut):
        return []
    parts = (pair.cut(tuple(slice(low, high + 1) for low, high in box)) for box in boxes)
    values = _values([each for part in parts for each in part.scaled_sums((0, 0, 0))], on_gpu)
    each = len(values) // len(boxes)
    return [Sums(*values[at : at + each]) for at in range(0, len(values), each)]


def _run(pair: Operands, name: str, on_gpu: bool) -> tuple[list[Any], Baseline | None, int]:
    """Return a kernel's own results, any baseline's figures, and how many pairs are left out."""
    results, left_out = _values(pair.run(name, *[1.0] * (pair.baseline is not None)), on_gpu), 0
    if pair.where is not None:
        if results.pop():
            raise OptionError("where holds integers other than 0 and 1; give a mask of bools")
        left_out = results.pop()
    if pair.baseline is None:
        return results, None, left_out
    fills, gaps, peak, largest, squares = (results.pop() for _ in Baseline._fields)
    largest, peak = struct.unpack("2d", struct.pack("2q", max(largest, 0), max(peak, 0)))
    scale = 2.0 ** -safe_exponent(squares) if 0 < largest < math.inf else 1.0
    if scale != 1:
        squares = _values(pair.run(name, scale), on_gpu)[len(results)]
    return results, Baseline(math.sqrt(squares) / scale, largest, peak, gaps, fills), left_out


def _values(results: Sequence[Array], on_gpu: bool) -> list[Any]:
    return read_all(results) if on_gpu else [*map(read, results)]


def _index(*records: Sequence[int], shape: Index) -> Index | None:
    """Return the index in the first of these results of `_argmax` that found anything."""
    for record in records:
        if record[0]:
            return unravel(record[1], shape)
    return None
