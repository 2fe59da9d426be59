"""The figures that describe how two tensors differ, and how those of blocks add up."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.verify.tensors import regions, slices, surveys
from akg_compare.verify.tensors.baseline import MAX_TIMES, RMSE_TIMES, Baseline, ratio
from akg_compare.verify.tensors.digits import format_values
from akg_compare.verify.tensors.moments import Moments
from akg_compare.verify.tensors.regions import Index as Index
from akg_compare.verify.tensors.regions import Pattern, Period
from akg_compare.verify.tensors.regions import Ranges as Ranges
from akg_compare.verify.text import JsonObject

Scalar = bool | int | float | complex
# An index, and `actual` and `expected` there. A null is None.
Mismatch = tuple[Index, Scalar | None, Scalar | None]
# The two numbers of a pair, of any kind.
Values = tuple[Any, Any]

MISMATCHES_LISTED = surveys.LISTED
# Under this signal-to-noise ratio, in dB, the error is over a tenth of the values.
LOW_SNR = 20
# The distance between each float's two largest values, from the coarsest float to the finest.
TOP_STEPS = {
    "float8_e5m2fnuz": 2.0**13,
    "float8_e5m2": 2.0**13,
    "float8_e4m3fnuz": 2.0**4,
    "float8_e4m3fn": 2.0**5,
    "bfloat16": 2.0**120,
    "float16": 2.0**5,
    "float32": 2.0**104,
}
# These details speak of the pairs outside the tolerance.
_OF_TOLERANCE = ("tolerance", "first", "range", "regions", "period", "warning", "hint")
_OF_BASELINE = ("baseline_rmse", "baseline_max_abs", "error_ratio")
_BOXES_SHOWN = 4
CAP_WORDS = "1% of the largest expected magnitude"


class Cap(NamedTuple):
    """The default `atol` that the cap lowered, and how many pairs fail only for that."""

    atol: float
    mismatches: int


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class DiffReport:
    """How `actual` differs from `expected`.

    The maxima and means are over finite pairs, and each index is the first in C order. With no
    finite pair the errors are 0, and the maxima's indices and values are None.

    >>> import akg_compare as ac
    >>> report = ac.diff([0.0, 6.0, 1.0], [0.0, 4.0, 1.0])
    >>> report.ok, report.mismatches, report.max_abs, report.max_abs_index, report.max_rel
    (False, 1, 2.0, (1,), 0.5)
    """

    shape: Index
    actual_dtype: str
    expected_dtype: str
    rtol: float
    """The relative tolerance that applied: the one given, or the dtypes' default."""
    atol: float
    """The absolute tolerance that applied."""
    equal_nan: bool
    mismatches: int
    """Pairs that fail, those with a NaN or an infinity included."""
    nan_mismatches: int
    """Pairs that fail and hold a NaN."""
    inf_mismatches: int
    """Pairs that fail and hold an infinity, but no NaN."""
    null_mismatches: int = 0
    """Pairs of a null and a value."""
    unequal: int
    """Pairs that are not equal in value, within the tolerance or not."""
    max_abs: int | float
    """The largest `abs(actual - expected)`; an exact int for two integer tensors."""
    max_abs_index: Index | None
    max_abs_values: tuple[Scalar, Scalar] | None
    """`(actual, expected)` at `max_abs_index`."""
    max_rel: float
    """The largest `abs(actual - expected) / abs(expected)`; inf where only `expected` is 0."""
    max_rel_index: Index | None
    max_rel_values: tuple[Scalar, Scalar] | None
    """`(actual, expected)` at `max_rel_index`."""
    max_ulp: int
    """The largest distance in steps of the narrower dtype; for integers, the difference."""
    mean_abs: float = math.nan
    """The mean of `abs(actual - expected)`."""
    rmse: float = math.nan
    """The root of the mean squared error."""
    bias: float | complex = math.nan
    """The mean of `actual - expected`."""
    rel_l2: float = math.nan
    """The norm of the error over the norm of `expected`."""
    snr_db: float = math.nan
    """The signal-to-noise ratio, `-20 * log10(rel_l2)`."""
    cosine: float = math.nan
    """The cosine of the angle between the two tensors; 0 if just one is all zeros."""
    worst_index: Index | None = None
    """The first mismatch that is not finite, or else the failing pair with the largest error."""
    # These two may hold a NaN, which would make a report unequal to its copy.
    worst_values: Values | None = dataclasses.field(default=None, compare=False)
    """`(actual, expected)` at `worst_index`."""
    first_mismatches: tuple[Mismatch, ...] = dataclasses.field(default=(), compare=False)
    """Up to ten of `(index, actual, expected)`, in C order."""
    mismatch_ranges: Ranges | None = None
    """For each axis, the lowest and the highest index that fails."""
    left_out: int = 0
    """Pairs that `where` leaves out. They count in no other figure."""
    baseline_rmse: float | None = None
    """The baseline's RMSE against `expected`; None with no baseline, as are the next two."""
    baseline_max_abs: float | None = None
    """The baseline's largest error."""
    error_ratio: float | None = None
    """`rmse` over `baseline_rmse`: 0 with no error, and inf if only the baseline has none."""
    worst_slice: slices.Slice | None = dataclasses.field(default=None, compare=False)
    """The row, column or channel whose error stands out, with its SNR and share of the error."""

    _pattern: Pattern | None = dataclasses.field(default=None, compare=False)
    # What the reports of blocks need to be merged.
    _baseline: Baseline | None = dataclasses.field(default=None, compare=False)
    _moments: Moments | None = dataclasses.field(default=None, compare=False)
    _worst_key: tuple[int, int] = dataclasses.field(default=(0, 0), compare=False)
    # The largest finite magnitude in `expected`, while it may still cap `atol`.
    _peak: float = dataclasses.field(default=0.0, compare=False)
    _cap: Cap | None = dataclasses.field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """Whether no pair fails. It is False if `where` leaves out every pair."""
        return self.mismatches == 0 and not (self.left_out and not self.size)

    @property
    def size(self) -> int:
        """The number of pairs, but for those that `where` leaves out."""
        return math.prod(self.shape) - self.left_out

    @property
    def regions(self) -> tuple[Ranges, ...]:
        """Up to 16 boxes, each like `mismatch_ranges`, that together hold every pair that fails."""
        return self._shape_of_error.boxes

    @property
    def periods(self) -> tuple[Period, ...]:
        """For each axis on which the mismatches repeat: `(axis, start, last, step, width)`."""
        return self._shape_of_error.periods

    @property
    def _shape_of_error(self) -> Pattern:
        if self._pattern or self.mismatch_ranges is None:
            return self._pattern or Pattern()
        if self.mismatches == len(self.first_mismatches) and may_have_pattern(self):
            return regions.pattern_of_listed(tuple(each[0] for each in self.first_mismatches))
        return Pattern((self.mismatch_ranges,), (self.mismatches,))

    @property
    def by_baseline(self) -> bool:
        """Whether a baseline decides: there is one, and it is neither exact nor too far off."""
        if not (self._baseline and self._moments and self.baseline_rmse):
            return False
        return not self._baseline.is_too_far(self._moments.expected_norm)

    @property
    def baseline_problems(self) -> tuple[str, ...]:
        """Each of the baseline's limits that is broken, in words."""
        return tuple(
            f"{label} is {times:.3g} times the baseline's, over {most}"
            for label, times, most in (self._ratios() if self.by_baseline else ())
            if not times <= most
        )

    def _ratios(self) -> list[tuple[str, float, int]]:
        largest = ratio(self.max_abs, self.baseline_max_abs or 0)
        return [("RMSE", self.error_ratio or 0, RMSE_TIMES), ("max abs", largest, MAX_TIMES)]

    def to_dict(self) -> JsonObject:
        """Return the fields, `ok` and `size` in a form that strict JSON can hold.

        Numbers that are not finite become "inf", "-inf" or "nan", which `float` reads back, and
        a complex number becomes `{"real": ..., "imag": ...}`.

        >>> import akg_compare as ac
        >>> ac.diff([1.0], [0.0]).to_dict()["max_rel"]
        'inf'
        """
        fields = {name: for_json(getattr(self, name)) for name in _PUBLIC}
        unused = [name for name in ("null_mismatches", "left_out") if not fields[name]]
        for name in [*unused, *(_OF_BASELINE if self.error_ratio is None else ())]:
            del fields[name]
        return fields

    def __bool__(self) -> bool:
        # `assert diff(a, b)` would always pass, and `if diff(a, b)` reads as the opposite.
        raise DTypeError("a DiffReport is neither true nor false; test `report.ok`")

    def __repr__(self) -> str:
        counts = f"mismatches={self.mismatches} size={self.size}"
        errors = f"max_abs={format_error(self.max_abs)} max_rel={format_error(self.max_rel)}"
        return f"<DiffReport ok={self.ok} {counts} {errors} max_ulp={self.max_ulp}>"

    def __str__(self) -> str:
        return laid_out(self._verdict(), self.details())

    def _repr_html_(self) -> str:
        from html import escape

        left = 'style="text-align:left"'
        head = f'<tr><th colspan="2" {left}>{escape(self._verdict())}</th></tr>'
        row = f"<tr><th {left}>{{}}</th><td {left}>{{}}</td></tr>"
        body = "".join(row.format(*map(escape, detail)) for detail in self.details().items())
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"

    def _at(self, error: int | float, index: Index | None, values: Values | None) -> str:
        return format_error(error) + (f" {format_pair(self, index, values)}" if values else "")

    def _verdict(self) -> str:
        if self.left_out and not self.size:
            return f"Incomplete: where leaves out all {self.left_out:,} elements"
        if self.mismatches and (problems := self.baseline_problems):
            return f"Different: {'; '.join(problems)}"
        if not self.ok:
            share = format_share(self.mismatches, self.size)
            return f"Different: {self.mismatches:,} of {self.size:,} elements mismatch ({share})"
        if self.unequal:
            within = "within the baseline's limits" if self.by_baseline else "all within tolerance"
            return f"Close: {self.unequal:,} of {self.size:,} elements differ, {within}"
        return f"Same: {self.size:,} of {self.size:,} elements are equal"

    def _beside_baseline(self) -> str:
        rmse, largest = (f"{times:.3g}" for _, times, _ in self._ratios())
        text = f"RMSE {self.baseline_rmse:.3g} (ratio {rmse}), "
        text += f"max abs {self.baseline_max_abs:.3g} (ratio {largest})"
        if not self.baseline_rmse:
            text = "has no error, so the tolerance decides"
        elif self._baseline and not self.by_baseline:
            text += "; that is half of the values or more, so the tolerance decides"
        if self._baseline and self._baseline.gaps:
            text += f"; not a finite number in {self._baseline.gaps:,} of the pairs"
        return text

    def details(self, counts_mismatches: bool = True) -> dict[str, str]:
        """Return the lines that are printed under the verdict, by their labels."""
        compared = f"{self.actual_dtype} with {self.expected_dtype}, shape {self.shape}"
        details = {"compared": compared, "tolerance": f"rtol={self.rtol:g}, atol={self.atol:g}"}
        if self._cap and self.atol < self._cap.atol:
            details["tolerance"] += f" ({CAP_WORDS})"
        if self.by_baseline:
            over = f"over {self.atol:.3g} in {self.mismatches:,} of {self.size:,} elements"
            limits = f"{RMSE_TIMES} times the baseline's RMSE, {MAX_TIMES} times its max abs"
            details["tolerance"] = limits + f"; the error is {over}" * bool(self.mismatches)
        if self.left_out:
            details["compared"] += f", but for {self.left_out:,} that where leaves out"
        if self.error_ratio is not None:
            details["baseline"] = self._beside_baseline()
        if self.equal_nan:
            details["tolerance"] += ", equal_nan=True"
        counts = self.nan_mismatches, self.inf_mismatches, self.null_mismatches
        for label, count in zip(("NaN", "infinity", "null"), counts, strict=True):
            if count:
                details[label] = f"in {count:,} of the mismatches"
        if self.worst_index is not None and self.worst_values:
            details["worst"] = format_pair(self, self.worst_index, self.worst_values)
        if self.mismatches > 1 and self.mismatch_ranges:
            details["first"] = ", ".join(str(index) for index, *_ in self.first_mismatches)
            details["first"] += ", ..." * (self.mismatches > len(self.first_mismatches))
            details["range"] = format_ranges(self.mismatch_ranges, self.shape)
        details |= shape_details(self)
        if self.max_abs:
            details["max abs"] = self._at(self.max_abs, self.max_abs_index, self.max_abs_values)
            details["max rel"] = self._at(self.max_rel, self.max_rel_index, self.max_rel_values)
            details["max ULP"] = f"{self.max_ulp:,}"
        if self.max_abs and not math.isnan(self.rmse):
            details["error"] = f"mean {self.mean_abs:.3g}, RMSE {self.rmse:.3g}, "
            details["error"] += f"bias {self.bias:.3g}"
            details["SNR"] = f"{self.snr_db:.1f} dB, relative L2 {self.rel_l2:.3g}, "
            details["SNR"] += f"cosine {self.cosine:.9g}"
        if has_low_snr(self):
            fix = f"lower the tolerance, or gate with min_snr={LOW_SNR}"
            details["warning"] = f"the error is large beside these values; {fix}"
        hints = []
        if is_only_rounded(self):
            fix = "gate with max_ulp=0 alone"
            hints.append(f"they differ only by rounding to the narrower dtype; {fix}")
        if self._cap and self._cap.mismatches:
            some = f"{self._cap.mismatches:,} of the mismatches"
            which = "they" if self._cap.mismatches == self.mismatches else some
            hints.append(f"{which} would pass with atol={self._cap.atol:g}")
        if hints:
            details["hint"] = "; ".join(hints)
        if not counts_mismatches:
            unused = _OF_TOLERANCE if non_finite_mismatches(self) else ("worst", *_OF_TOLERANCE)
            details = {label: text for label, text in details.items() if label not in unused}
        return details


_PUBLIC = ("ok", "size", *(n.name for n in dataclasses.fields(DiffReport) if n.name[0] != "_"))
_PUBLIC += ("regions", "periods")


def may_have_pattern(report: DiffReport) -> bool:
    """Say whether the mismatches may be more than one solid box, or noise."""
    first, ranges = [each[0] for each in report.first_mismatches], report.mismatch_ranges or ()
    return not regions.is_shapeless(report.mismatches, ranges, first, math.prod(report.shape))


def shape_details(report: DiffReport, counts_mismatches: bool = True) -> dict[str, str]:
    """Return the lines on the shape of the error, by their labels."""
    details, shape = {}, report.shape
    boxes, counts, periods = report._shape_of_error if counts_mismatches else Pattern()
    if periods:
        details["period"] = " and ".join(regions.format_period(n, shape) for n in periods)
    if boxes[1:] and not periods:
        largest = sorted(zip(counts, boxes, strict=True), key=lambda each: -each[0])[:_BOXES_SHOWN]
        shown = (f"{count:,} in {regions.format_box(box, shape)}" for count, box in largest)
        details["regions"] = ", ".join(shown)
        if more := len(boxes) - len(largest):
            details["regions"] += f", and {more} more"
    if report.worst_slice:
        at, snr_db, share = report.worst_slice
        details["stands out"] = f"{slices.format_slice(at, shape)} has an SNR of {snr_db:z.1f} dB"
        details["stands out"] += f" and {share:.0%} of the squared error"
    return details


def report_of(fields: dict[str, Any]) -> DiffReport:
    """As `DiffReport(**fields)`, whose thirty frozen assignments are slow beside a small `diff`."""
    report = object.__new__(DiffReport)
    vars(report).update(fields)
    return report


def baseline_fields(baseline: Baseline, moments: Moments, rmse: float) -> dict[str, Any]:
    """Return the report's fields for a baseline."""
    own = baseline.norm / math.sqrt(moments.sums.pairs or 1)
    figures = own, baseline.largest, ratio(rmse, own)
    return dict(zip(_OF_BASELINE, figures, strict=True), _baseline=baseline)


def laid_out(verdict: str, details: dict[str, str]) -> str:
    return "\n".join([verdict, *(f"  {label + ':':<12}{text}" for label, text in details.items())])


def non_finite_mismatches(report: DiffReport) -> int:
    """Count the mismatches that no gate excuses: those with a NaN, an infinity or a null."""
    return report.nan_mismatches + report.inf_mismatches + report.null_mismatches


def has_low_snr(report: DiffReport) -> bool:
    """Say whether the pairs match only because the tolerance is large beside the values."""
    return report.ok and report.snr_db < LOW_SNR and not report.by_baseline


def uncapped(report: DiffReport) -> DiffReport:
    """Return a report with the `atol` and the count of mismatches that it had before the cap."""
    if (cap := report._cap) is None:
        return report
    mismatches = report.mismatches - cap.mismatches
    return dataclasses.replace(report, atol=cap.atol, mismatches=mismatches, _cap=None)


def steps_apart(report: DiffReport) -> int:
    """Return `max_ulp`, but count an overflow in steps of the largest size, not as one."""
    floats = {dtypes.part_of(n) for n in (report.actual_dtype, report.expected_dtype)}
    if len(floats) == 1 or not (narrow := floats & TOP_STEPS.keys()):
        return report.max_ulp
    # A complex distance is up to this many times its larger part.
    slack = 2**0.5 if "complex" in report.actual_dtype + report.expected_dtype else 1
    step = next(step for dtype, step in TOP_STEPS.items() if dtype in narrow)
    return max(report.max_ulp, int(min(report.max_abs / step / slack, 2.0**64)))


def is_only_rounded(report: DiffReport) -> bool:
    """Say whether pairs fail although one side is the other, cast to a narrower float."""
    is_cast = report.actual_dtype != report.expected_dtype and not steps_apart(report)
    return is_cast and report.mismatches > 0 and not non_finite_mismatches(report)


def merge_reports(shape: Index, parts: Iterable[tuple[Index, DiffReport]]) -> DiffReport:
    """Return the report of a whole tensor from those of its blocks, which may come in any order.

    Each part is the index of a block's first element in the whole, and the block's report.

    >>> import akg_compare as ac
    >>> parts = [((0,), ac.diff([1, 2], [1, 2])), ((2,), ac.diff([3, 9], [3, 4]))]
    >>> merge_reports((4,), parts).max_abs_index
    (3,)
    """
    blocks = [_moved(block, offset) for offset, block in parts]
    covered = sum(math.prod(block.shape) for block in blocks)
    if not blocks or covered != math.prod(shape):
        cause = f"blocks of {covered} elements in all do not make up the shape {tuple(shape)}"
        raise ShapeError(f"{cause}; pass every block once, and one empty block for an empty tensor")
    by_abs = min(blocks, key=lambda block: _rank(block.max_abs, block.max_abs_index))
    by_rel = min(blocks, key=lambda block: _rank(block.max_rel, block.max_rel_index))
    fields = {key: getattr(by_rel, key) for key in ("max_rel", "max_rel_index", "max_rel_values")}
    for count in ("mismatches", "nan_mismatches", "inf_mismatches", "null_mismatches", "unequal"):
        fields[count] = sum(getattr(block, count) for block in blocks)
    fields["left_out"] = sum(block.left_out for block in blocks)
    if all(moments := [block._moments for block in blocks]):
        fields |= Moments.merged([*filter(None, moments)]).fields()
    if baselines := [block._baseline for block in blocks if block._baseline]:
        fields |= baseline_fields(Baseline.merged(baselines), fields["_moments"], fields["rmse"])
    if failing := [block for block in blocks if block.worst_index is not None]:
        worst = min(failing, key=lambda block: worst_rank(block._worst_key, block.worst_index))
        fields |= {n: getattr(worst, n) for n in ("worst_index", "worst_values", "_worst_key")}
        listed = (each for block in failing for each in block.first_mismatches)
        fields["first_mismatches"] = tuple(sorted(listed)[:MISMATCHES_LISTED])
        fields["mismatch_ranges"] = hull(block.mismatch_ranges or () for block in failing)
    if caps := [block._cap for block in blocks if block._cap]:
        fields["_cap"] = Cap(max(caps).atol, sum(cap.mismatches for cap in caps))
    fields |= {n: max(getattr(block, n) for block in blocks) for n in ("max_ulp", "_peak")}
    own = [
        (n.worst_slice, n.shape, m.squares[0])
        for n in blocks
        if n.worst_slice and (m := n._moments)
    ]
    is_known = own and "_moments" in fields and not any(fields["_moments"].exponents)
    fields["worst_slice"] = slices.merged(shape, fields["_moments"].sums, own) if is_known else None
    return dataclasses.replace(by_abs, shape=tuple(shape), _pattern=None, **fields)


def worst_rank(key: tuple[int, int], index: Index | None) -> tuple[Any, ...]:
    """Sort failing pairs, the worst first, by the two keys of `differences.Failures`."""
    severe, largest = key
    return -severe, 0 if severe else -largest, index


def hull(boxes: Iterable[Ranges]) -> Ranges:
    """Return the narrowest ranges that hold all of these."""
    return tuple((min(axis)[0], max(end for _, end in axis)) for axis in zip(*boxes, strict=True))


def shifted(index: Index, offset: Index) -> Index:
    """Return a block's index as one of the whole. A column of a frame has one axis fewer."""
    steps = itertools.zip_longest(offset, index, fillvalue=0)
    return tuple(int(start + step) for start, step in steps)


def shifted_ranges(ranges: Ranges, offset: Index) -> Ranges:
    lows, highs = (shifted(tuple(axis[end] for axis in ranges), offset) for end in (0, 1))
    return tuple(zip(lows, highs, strict=True))


def format_ranges(ranges: Ranges, shape: Index) -> str:
    """Write where the mismatches lie, as in "axis 0: all 8; axis 1: 60 to 63 of 64"."""
    spans = (
        f"all {size}" if high - low == size - 1 else f"{_span(low, high)} of {size}"
        for (low, high), size in zip(ranges, shape, strict=True)
    )
    return "; ".join(f"axis {axis}: {span}" for axis, span in enumerate(spans))


def format_error(error: int | float) -> str:
    """Write an integer in full and a float to six digits."""
    return f"{error:,}" if isinstance(error, int) else f"{error:.6g}"


def format_share(part: int, whole: int) -> str:
    """Write a percentage that is 0% only for none and 100% only for all."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.01%" if percent < 0.01 else ">99.9%" if percent > 99.9 else f"{percent:.3g}%"


def _rank(error: int | float, index: Index | None) -> tuple[bool, int | float, Index]:
    """Sort the larger error first, then the earlier index, and a block with no finite pair last."""
    return index is None, -error, index or ()


def _moved(block: DiffReport, offset: Index) -> DiffReport:
    indices = ((n, getattr(block, n)) for n in ("max_abs_index", "max_rel_index", "worst_index"))
    fields: dict[str, Any] = {n: shifted(at, offset) for n, at in indices if at is not None}
    if block.mismatch_ranges is not None:
        listed = ((shifted(at, offset), *values) for at, *values in block.first_mismatches)
        fields["first_mismatches"] = tuple(listed)
        fields["mismatch_ranges"] = shifted_ranges(block.mismatch_ranges, offset)
    if own := block.worst_slice:
        sides = zip(own.at, shifted(tuple(n or 0 for n in own.at), offset), strict=True)
        fields["worst_slice"] = own._replace(at=tuple(n if n is None else to for n, to in sides))
    return dataclasses.replace(block, **fields)


def _span(low: int, high: int) -> str:
    return f"only {low}" if low == high else f"{low} to {high}"


def format_pair(report: DiffReport, index: Index | None, values: Values) -> str:
    actual, expected = format_values(values, (report.actual_dtype, report.expected_dtype))
    return f"at {index}: actual {actual}, expected {expected}"


def for_json(value: object) -> object:
    if isinstance(value, Period | slices.Slice):
        return {name: for_json(item) for name, item in value._asdict().items()}
    if isinstance(value, tuple):
        return [for_json(item) for item in value]
    if isinstance(value, complex):
        return {"real": for_json(value.real), "imag": for_json(value.imag)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
