"""The first row at which the error jumps. docs/reference/layers.md has the rule."""

from collections.abc import Sequence

from akg_compare.dtypes import is_inexact, part_of
from akg_compare.verify.tensors.report import (
    LOW_SNR,
    DiffReport,
    has_low_snr,
    non_finite_mismatches,
    steps_apart,
    uncapped,
)

# In sound runs of four transformers and ResNet-50, no layer multiplied the noise by as much as 4.
JUMP = 6
# Two steps of a float are up to this many times its rounding.
_OUTLIER = 4
# Masks hold -1e9, or the dtype's lowest value.
_MASKED = 1e9
# The relative error that one layer may add. Narrow floats are summed in float32 and rounded once,
# so theirs is the unit roundoff; in the wide ones, each step of a long sum rounds.
_ROUNDING = {
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "float32": 2.0**-20,
    "float64": 2.0**-44,
}
# Each row's name, status, `ok` and report.
Rows = Sequence[tuple[str, str, bool, DiffReport | None]]


def first_divergence(rows: Rows) -> str | None:
    """Name the first failing row whose error is far above its rounding and all before it.

    If only rows that pass jump so, name the first to fail after one of them. A row that
    has a baseline jumps if it is over the baseline's limits.
    """
    noise, has_jumped, fallback = _Noise(), False, None
    end = max((place + 1 for place, (_, _, ok, _) in enumerate(rows) if not ok), default=0)
    for name, status, ok, report in rows[:end]:
        if report is None:
            if status in ("shape", "different"):
                return name
        elif report.by_baseline:
            # The baseline shows what the noise is here, so nothing need be guessed.
            if not (report.ok or _is_rounded_outlier(report)):
                return name
            noise.add(report)
        elif noise.explains(report):
            if has_jumped and fallback is None and status == "different":
                fallback = name
        elif not ok:
            return name
        else:
            has_jumped = True
            # The user accepts this error, as that of a quantised tensor.
            if report.snr_db >= LOW_SNR and is_inexact(report.expected_dtype):
                noise.add(report)
    return fallback


class _Noise:
    """The largest errors of the rows so far."""

    relative = absolute = 0.0

    def add(self, report: DiffReport) -> None:
        self.relative = max(self.relative, report.rel_l2)
        self.absolute = max(self.absolute, report.rmse)

    def explains(self, report: DiffReport) -> bool:
        """Say whether a row's error is no jump, and if so add it to the noise."""
        if non_finite_mismatches(report):
            return False
        dtypes = report.actual_dtype, report.expected_dtype
        roundings = [_ROUNDING.get(part_of(dtype), 0.0) for dtype in dtypes]
        if not (rounding := max(roundings)):
            # Noise flips the near ties of an argmax or a mask, however far apart the values are.
            return report.unequal <= JUMP * self.relative * report.size
        if all(roundings) and report.max_ulp <= 1 and not _is_clipped(report):
            # Only a cast, even if values underflowed, or a mask holds each dtype's lowest value.
            self.relative = max(self.relative, min(report.rel_l2, rounding))
            return True
        if report.rel_l2 <= JUMP * max(self.relative, rounding):
            self.add(report)
            return True
        # Where values cancel, only the noise is left: the signal fell, and the error did not rise.
        return has_low_snr(uncapped(report)) and report.rmse <= JUMP * self.absolute


def _is_rounded_outlier(report: DiffReport) -> bool:
    """Say whether the whole error is within a few roundings of the largest value.

    One huge activation then decides the RMSE, and the baseline may have rounded it luckily.
    """
    peak = report._baseline.peak if report._baseline else 0.0
    most = _OUTLIER * _ROUNDING.get(part_of(report.actual_dtype), 0.0) * peak
    return not non_finite_mismatches(report) and report.rmse * report.size**0.5 <= most


def _is_clipped(report: DiffReport) -> bool:
    """Say whether a value overflowed the narrower dtype, and is no mask's stand-in for -inf."""
    return steps_apart(report) > 1 and max(map(abs, report.max_abs_values or ())) < _MASKED
