"""The first row at which the error jumps. docs/layers.md has the rule and its limits."""

from collections.abc import Iterable
from typing import Protocol

from akg_compare.diffing.report import DiffReport, is_faint, non_finite_mismatches, steps_apart
from akg_compare.dtypes import part_of

# In sound runs of four transformers and ResNet-50, no layer multiplied the noise by as much as 4.
JUMP = 6
# Masks hold -1e9, or the dtype's lowest value.
_MASKED = 1e9
# The relative error that one layer may add. Narrow floats are summed in float32 and rounded once,
# so theirs is the unit roundoff; in the wide ones, each step of a long sum rounds.
_ROUNDING = {
    "float8_e5m2": 2.0**-3,
    "float8_e4m3fn": 2.0**-4,
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "float32": 2.0**-20,
    "float64": 2.0**-44,
}


class Compared(Protocol):
    """What the rule reads of a row."""

    @property
    def name(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def report(self) -> DiffReport | None: ...


def first_divergence(rows: Iterable[Compared]) -> str | None:
    """Name the first row whose error is far above both its dtype's rounding and all before it."""
    relative_noise = absolute_noise = 0.0
    for row in rows:
        if (report := row.report) is None:
            if row.status in ("shape", "different"):
                return row.name
            continue
        if non_finite_mismatches(report):
            return row.name
        dtypes = report.actual_dtype, report.expected_dtype
        roundings = [_ROUNDING.get(part_of(dtype), 0.0) for dtype in dtypes]
        if not (rounding := max(roundings)):
            # Noise flips the near ties of an argmax or a mask, however far apart the values are.
            if report.unequal > JUMP * relative_noise * report.size:
                return row.name
        elif all(roundings) and report.max_ulp <= 1 and not _is_clipped(report):
            # Only a cast, even if values underflowed, or a mask holds each dtype's lowest value.
            relative_noise = max(relative_noise, min(report.rel_l2, rounding))
        elif report.rel_l2 <= JUMP * max(relative_noise, rounding):
            relative_noise = max(relative_noise, report.rel_l2)
            absolute_noise = max(absolute_noise, report.rmse)
        # Where values cancel, only the noise is left: the signal fell, and the error did not rise.
        elif not (is_faint(report) and report.rmse <= JUMP * absolute_noise):
            return row.name
    return None


def _is_clipped(report: DiffReport) -> bool:
    """Say whether a value overflowed the narrower dtype, and is no mask's stand-in for -inf."""
    return steps_apart(report) > 1 and max(map(abs, report.max_abs_values or ())) < _MASKED
