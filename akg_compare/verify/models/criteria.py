"""What two tensors must meet to pass: a tolerance, or gates on the figures."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from akg_compare.errors import OptionError
from akg_compare.verify.tensors.baseline import MAX_TIMES, RMSE_TIMES
from akg_compare.verify.tensors.operands import Tolerance, number
from akg_compare.verify.tensors.report import (
    CAP_WORDS,
    DiffReport,
    format_share,
    non_finite_mismatches,
    steps_apart,
    uncapped,
)


class Gate(NamedTuple):
    """A bound on one figure. `words` writes the figure, and `valid` is the range of the bound."""

    figure: Callable[[DiffReport], float]
    label: str
    words: Callable[[float], str]
    valid: tuple[float, float]


GATES = {
    "min_snr": Gate(lambda n: n.snr_db, "SNR", "{:.6g} dB".format, (-math.inf, math.inf)),
    "min_cosine": Gate(lambda n: n.cosine, "cosine", "{:.12g}".format, (-1, 1)),
    "max_ulp": Gate(steps_apart, "max ULP", "{:,.0f}".format, (0, math.inf)),
    "max_mismatch_share": Gate(
        lambda n: n.mismatches / (n.size or 1), "mismatch share", "{:.6g}".format, (0, 1)
    ),
}
# What can be set for the names that match a pattern.
BY_NAME = ("rtol", "atol", *GATES)
Pattern = tuple[str, Mapping[str, float | None]]


@dataclasses.dataclass(frozen=True)
class Criteria:
    """Every gate must hold. Gates replace the default tolerances, but not one that was given."""

    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = False
    gates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    check_dtype: bool = False

    @classmethod
    def of(
        cls, tolerance: Tolerance, bounds: Iterable[float | None], check_dtype: object
    ) -> Criteria:
        """Take a bound, or None, for each of `GATES`."""
        usual = cls(*tolerance, {}, bool(check_dtype))
        return usual.changed(**dict(zip(GATES, bounds, strict=True)))

    def changed(self, **options: Any) -> Criteria:
        """Return these with other values of `BY_NAME`. None lifts a gate."""
        gates = {**self.gates, **{n: options.pop(n) for n in GATES if n in options}}
        checked = {
            name: bound_of(name, given) for name, given in gates.items() if given is not None
        }
        return dataclasses.replace(self, gates=checked, **options)

    @property
    def holds_tolerance(self) -> bool:
        """Whether every pair must be within the tolerance."""
        is_given = self.rtol is not None or self.atol is not None
        return not self.gates or (is_given and "max_mismatch_share" not in self.gates)

    def problems(self, report: DiffReport) -> tuple[str, ...]:
        """Say each way in which a report fails."""
        found: list[str] = []
        if report.left_out and not report.size:
            return ("where leaves out every pair",)
        if report.by_baseline:
            found += report.baseline_problems
        if self.holds_tolerance and not (report.by_baseline or report.ok):
            share = format_share(report.mismatches, report.size)
            found.append(f"{share} of the pairs are outside the tolerance")
        elif count := non_finite_mismatches(report):
            found.append(f"a NaN, infinity or null mismatches in {count:,} of the pairs")
        for name, bound in self.gates.items():
            gate, is_least = GATES[name], name.startswith("min_")
            if report.by_baseline and name == "max_mismatch_share":
                continue
            value = gate.figure(report)
            if not (value >= bound if is_least else value <= bound):
                side = "under" if is_least else "over"
                found.append(f"{gate.label} {gate.words(value)} is {side} {gate.words(bound)}")
        return tuple(found)

    def requirement(self, reports: Collection[DiffReport]) -> str:
        """Say what these reports had to meet, with the default tolerances that applied to them."""
        has_baseline = any(each.by_baseline for each in reports)
        reports = [each for each in reports if not each.by_baseline]
        used = sorted({(each.rtol, each.atol) for each in map(uncapped, reports)}, reverse=True)
        within = " or ".join(f"rtol={rtol:g}, atol={atol:g}" for rtol, atol in used)
        if self.rtol is None and self.atol is None and used:
            within += " (by dtype)"
        if any(each._cap for each in reports):
            within += f", with atol at most {CAP_WORDS}"
        parts = [f"every pair within {within or 'the tolerance'}"] * self.holds_tolerance
        if has_baseline:
            limits = (
                f"RMSE at most {RMSE_TIMES} and max abs at most {MAX_TIMES} times the baseline's"
            )
            rest = f" (where that sets no limit, {parts[0]})" if parts and reports else ""
            parts = [limits + rest]
        for name, bound in self.gates.items():
            gate, side = GATES[name], "at least" if name.startswith("min_") else "at most"
            outside = f" outside {within}" if name == "max_mismatch_share" and used else ""
            parts.append(f"{gate.label} {side} {gate.words(bound)}{outside}")
        return " and ".join([*parts, *["the same dtype"] * self.check_dtype])


def restoring_atol(report: DiffReport, gates: Mapping[str, float], holds: bool) -> float | None:
    """Return the `atol` with which a report that fails only by the cap would pass."""
    if (before := uncapped(report)) is report:
        return None
    criteria = Criteria(atol=before.atol if holds else None, gates=gates)
    return before.atol if criteria.problems(report) and not criteria.problems(before) else None


class Rules:
    """The criteria for each name. Each pattern that matches changes them, in the order given."""

    def __init__(self, usual: Criteria, patterns: Sequence[Pattern] = ()) -> None:
        self._patterns = patterns
        self.criteria: dict[tuple[str, ...], Criteria] = {(): usual}
        for _, options in patterns:
            usual.changed(**options)

    def matching(self, name: str) -> tuple[str, ...]:
        """Return a name's key in `criteria`."""
        if not (own := [each for each in self._patterns if fnmatchcase(name, each[0])]):
            return ()
        if (globs := tuple(dict(own))) not in self.criteria:
            options = {key: each for _, options in own for key, each in options.items()}
            self.criteria[globs] = self.criteria[()].changed(**options)
        return globs


def patterns_of(tolerances: object) -> list[Pattern]:
    """Check the `tolerances` of `diff_all`."""
    pairs: list[Any] = [*tolerances.items()] if isinstance(tolerances, Mapping) else [(None, None)]
    for glob, options in pairs:
        if not (isinstance(glob, str) and isinstance(options, Mapping)):
            fix = "give options by pattern, as in {'*.bias': {'atol': 1e-3}}"
            raise OptionError(f"tolerances is {tolerances!r}; {fix}")
        for key in options.keys() - BY_NAME:
            raise OptionError(f"the tolerance for {glob!r} sets {key!r}; use {', '.join(BY_NAME)}")
    return pairs


def bound_of(name: str, given: object) -> float:
    low, high = GATES[name].valid
    # A distance between integers can be too large for a float to hold exactly.
    value = given if type(given) is int and abs(given) < 2**66 else number(given)
    if value is None or not low <= value <= high:
        span = f" from {low:g} to {high:g}" if low > -math.inf else ""
        raise OptionError(f"{name} is {given!r}; give a number{span}")
    return value
