"""The result of comparing many tensors: a row for each name, and the verdict."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from akg_compare.api.extension import Array
from akg_compare.errors import DTypeError, OptionError
from akg_compare.verify.formats.checkpoint import Files
from akg_compare.verify.formats.tensors import natural_order
from akg_compare.verify.models import divergence, kinds
from akg_compare.verify.models.criteria import restoring_atol
from akg_compare.verify.tensors.report import (
    CAP_WORDS,
    LOW_SNR,
    DiffReport,
    Index,
    for_json,
    is_only_rounded,
    non_finite_mismatches,
)
from akg_compare.verify.tensors.slices import RUINED, format_slice
from akg_compare.verify.text import JsonObject, counted, printable, some, spelled, with_kinds

# Each status and its words in the verdict, from worst to best.
STATUSES = {
    "shape": "of another shape",
    "dtype": "of another dtype",
    "different": "different",
    "only_actual": "only in actual",
    "only_expected": "only in expected",
    "close": "close",
    "same": "same",
}
NO_VALUE = "no value in the export"
_FILE_HEADINGS = {
    "read": "read",
    "missed": "not read (compare separately, or {})",
    "skipped": "skipped",
}
_RANKS = {status: rank for rank, status in enumerate(STATUSES)}
_NAMED, _LISTED = 3, 10
# With names on one side excused, less than this is too little to call the two alike.
_LEAST_SHARE = 0.5

# Gives each block of a pair again: the index of its first element, and its two sides.
BlockReader = Callable[[], Iterable[tuple[Index, Array, Array]]]


class Match(NamedTuple):
    """Two names that a graph or `match_values` paired."""

    actual: str
    expected: str
    transposed: bool


class Side(NamedTuple):
    """What one side holds under a name. What is not a tensor has its type's name, and no shape."""

    dtype: str
    shape: Index | None


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Row:
    """The result for one name. There is a report if both sides have a tensor of one shape."""

    name: str
    status: str
    """From worst to best: "shape", "dtype", "different", "only_actual", "only_expected", "close"
    or "same"."""
    ok: bool
    """Whether it passes."""
    actual: Side | None
    """Its dtype and shape there, or None if that side lacks the name."""
    expected: Side | None
    report: DiffReport | None = None
    problems: tuple[str, ...] = ()
    """Each way in which it fails."""
    gates: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    """The gates that its report had to meet, by their keywords."""
    holds_tolerance: bool = True
    """Whether every pair had to be within the tolerance, or the baseline's limits."""

    def __setstate__(self, state: Sequence[Any]) -> None:
        # A field that is newer than the pickle takes its default.
        Row.__init__(self, *state)

    @property
    def counts_mismatches(self) -> bool:
        """Whether the tolerance had a part in its verdict."""
        return self.holds_tolerance or "max_mismatch_share" in self.gates

    @property
    def error_ratio(self) -> float | None:
        """Its RMSE over the baseline's, or None unless a baseline decides."""
        return (
            self.report.error_ratio if self.report is not None and self.report.by_baseline else None
        )

    @property
    def dtype_text(self) -> str:
        """The dtype, or both if they differ."""
        return _both(side.dtype for side in (self.actual, self.expected) if side)

    @property
    def shape_text(self) -> str:
        """The shape, or both if they differ."""
        shapes = (side.shape for side in (self.actual, self.expected) if side)
        return _both(str(shape) for shape in shapes if shape is not None)

    def to_dict(self) -> JsonObject:
        """Return the row in a form that strict JSON can hold."""
        fields: JsonObject = {"name": self.name, "status": self.status, "ok": self.ok}
        for name, side in (("actual", self.actual), ("expected", self.expected)):
            fields[f"{name}_dtype"] = side and side.dtype
            fields[f"{name}_shape"] = list(side.shape) if side and side.shape is not None else None
        figures = {} if self.report is None else self.report.to_dict()
        return fields | figures | fields | {"problems": list(self.problems)}

    def __repr__(self) -> str:
        snr = "" if self.report is None else f" snr_db={self.report.snr_db:.1f}"
        return f"<Row {self.name!r} {self.status}{snr}>"


def by_error(row: Row) -> tuple[float, ...]:
    if row.report is None:
        return _RANKS[row.status], False, 0
    return _RANKS[row.status], not non_finite_mismatches(row.report), -row.report.max_abs


def by_snr(row: Row) -> tuple[float, ...]:
    """Sort NaN and infinity mismatches first, then the lowest SNR, and other rows last."""
    if row.report is None:
        return True, math.inf, _RANKS[row.status]
    return not non_finite_mismatches(row.report), row.report.snr_db, math.inf


ORDERS: dict[str, Callable[[Row], tuple[float, ...]] | None] = {
    "worst": by_error,
    "snr": by_snr,
    "order": None,
    "name": None,
}


@dataclasses.dataclass(repr=False)
class Comparison:
    """The rows, in the expected side's order, and the verdict on them."""

    rows: list[Row]
    """One for each name, in the expected side's order."""
    required: str
    """What a row had to meet, in words."""
    sides: tuple[str, str] = ("actual", "expected")
    """The path of each side that is a checkpoint."""
    files: tuple[Files | None, Files | None] = (None, None)
    revisits: Mapping[str, BlockReader] = dataclasses.field(default_factory=dict, compare=False)
    # Whether advice names flags, and not keywords.
    is_command: bool = False
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names that one side does not store, each with the name that stood in for it."""
    matched: Sequence[Match] = ()
    """The pairs that a graph or `match_values` made."""
    wired: int = 0
    """How many of those, from the first on, a graph decided."""
    unchecked: Sequence[str] = ()
    """The rows that would pass as well if they were swapped or transposed."""
    passed_over: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The entries of a file that hold nothing to compare, each with what it is."""
    uncompared: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The entries that could not be compared, each with what it is."""
    settings: Mapping[str, tuple[object, object]] = dataclasses.field(default_factory=dict)
    """The settings that differ, each with its actual and its expected value."""
    is_exact: bool = False
    share_compared: float | None = None
    """With `ignore_missing`, the share of the elements that both sides have."""
    cautions: Sequence[str] = ()
    hints: Sequence[str] = ()
    masked: Sequence[str] = ()
    """The tensors to which `where` applied."""
    unmasked: Sequence[str] = ()
    """The tensors that `where` does not fit, which were compared whole."""
    # Those of them that have the mask's axes elsewhere, and so may differ only in their padding.
    _padded: frozenset[str] = frozenset()

    @property
    def ok(self) -> bool:
        """Whether everything was compared, and agreed."""
        return self.verdict == "OK"

    @property
    def verdict(self) -> str:
        """One of "OK", "DIFFERENT" and "INCOMPLETE"."""
        if not all(row.ok for row in self.rows) or (self.is_exact and self.settings):
            return "DIFFERENT"
        has_gaps = self.uncompared or any(side and side.missed for side in self.files)
        return "INCOMPLETE" if has_gaps or self._is_mostly_missing else "OK"

    @property
    def _is_mostly_missing(self) -> bool:
        return self.share_compared is not None and self.share_compared < _LEAST_SHARE

    @functools.cached_property
    def first_divergence(self) -> str | None:
        """The name of the first row at which the error jumps above rounding noise."""
        rows = [(n.name, n.status, n.ok, n.report) for n in self.rows]
        sure = [row for row in rows if row[0] not in self._padded or row[3] is None]
        found = divergence.first_divergence(sure)
        return divergence.first_divergence(rows) if found is None and self._padded else found

    @functools.cached_property
    def _pooled(self) -> kinds.Pooled:
        return kinds.pooled((row.name, row.report) for row in self.rows)

    @property
    def snr_db(self) -> float | None:
        """The SNR of all the float tensors that were measured, or None if there are none."""
        return self._pooled.snr_db

    @property
    def snr_db_by_kind(self) -> dict[str, float]:
        """The same for each kind of layer, such as "q_proj", lowest first."""
        return self._pooled.by_kind

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What the verdict alone would hide."""
        close = (row for row in self.rows if row.status == "close")
        noisy = [row for row in close if row.report is not None and row.report.snr_db < LOW_SNR]
        cautions = [*self.cautions, *self._wrong_slices()]
        if not noisy:
            return cautions
        fix = f"to fail them, give {self._option('min_snr', LOW_SNR)}"
        if any("min_snr" in row.gates for row in noisy):
            fix += " in place of the lower one"
        elif not any(row.gates for row in self.rows):
            # Or the gate would pass what only the default tolerance fails.
            fix += f" and {self._option('max_mismatch_share', 0)}"
        cause = f"under {LOW_SNR} dB, so the error is over a tenth of the values"
        names = some([row.name for row in sorted(noisy, key=by_snr)])
        return [*cautions, f"close, but {cause}: {names}; {fix}"]

    def _wrong_slices(self) -> Iterator[str]:
        """Name the rows and channels that are ruined in tensors that pass."""
        passing = ((n.name, n.report) for n in self.rows if n.ok and n.report is not None)
        found = sorted(
            (own.snr_db, f"{format_slice(own.at, report.shape)} of {name or 'the tensor'}")
            for name, report in passing
            if (own := report.worst_slice) and own.snr_db < RUINED
        )
        if found:
            names = some(f"{place} ({snr_db:z.1f} dB)" for snr_db, place in found)
            yield f"close, but one row or channel is under {RUINED} dB, far below the rest: {names}"

    def _option(self, keyword: str, value: float) -> str:
        return spelled(keyword, self.is_command, f"{value:g}")

    def _tolerance_hints(self) -> Iterator[str]:
        """Say which options would pass the rows that fail only by a cast, or by the cap on atol."""
        failing = [
            (n, n.report) for n in self.rows if n.status == "different" and n.report is not None
        ]
        if cast := [row.name for row, report in failing if is_only_rounded(report)]:
            fix = f"gate with {self._option('max_ulp', 0)} alone"
            yield f"only rounded to the narrower dtype: {some(cast)}; {fix}"
        atols = {
            n.name: restoring_atol(report, n.gates, n.holds_tolerance) for n, report in failing
        }
        if tiny := {name: atol for name, atol in atols.items() if atol}:
            fix = f"to pass them, give {self._option('atol', max(tiny.values()))}"
            # A tolerance for all would then hold beside the gates of the others.
            if not all(row.counts_mismatches for row in self.rows):
                fix += f" for their names, in {'--tolerance' if self.is_command else 'tolerances='}"
            yield f"failing only as atol is at most {CAP_WORDS}: {some(tiny)}; {fix}"
        if padded := [row.name for row, _ in failing if row.name in self._padded]:
            own = "" if self.is_command else "a mask of their own, as in where={glob: mask}, or "
            fix = f"give them {own}to {spelled('exclude', self.is_command)}"
            yield f"padding may be what fails, as the mask does not fit: {some(padded)}; {fix}"

    def sorted(self, order: str = "worst") -> list[Row]:
        """Return the rows by "worst" status and error, lowest "snr", "order" or "name"."""
        if not isinstance(order, str) or order not in ORDERS:
            raise OptionError(f"order is {order!r}; give one of {', '.join(ORDERS)}")
        rows = self._by_name if order in ("worst", "name") else self.rows
        return sorted(rows, key=key) if (key := ORDERS[order]) else list(rows)

    @functools.cached_property
    def _by_name(self) -> list[Row]:
        return sorted(self.rows, key=lambda row: natural_order(row.name))

    def summary(self) -> str:
        """Sum up the rows in one line."""
        counts = Counter(row.status for row in self.rows)
        tally = [f"{counts[each]:,} {words}" for each, words in STATUSES.items() if counts[each]]
        total = counted(len(self.rows), "tensor")
        clauses = [": ".join(filter(None, (self.verdict, total, ", ".join(tally))))]
        if counts.keys() == {"only_actual", "only_expected"}:
            clauses.append("no name is in both")
        if self.share_compared is not None:
            # Rounded down, so that neither half nor all is claimed too soon.
            percent = math.floor(self.share_compared * 10_000) / 100
            clauses.append(f"{percent:g}% of the elements were compared")
        if ratios := [(n.error_ratio, n.name) for n in self.rows if n.error_ratio is not None]:
            ratio, name = max(ratios, key=lambda each: each[0])
            place = f", in {printable(name)}" * (len(ratios) > 1)
            clauses.append(f"highest error ratio {ratio:.3g}{place}")
        if self.masked:
            clauses.append(f"the mask applied to {len(self.masked):,}")
        if lost := [name for name, kind in self.passed_over.items() if kind == NO_VALUE]:
            clauses.append(f"the export has no value for {printable(some(lost))}")
        if self.unchecked:
            clauses.append(f"wiring not checked: {printable(some(self.unchecked))}")
        if self.settings:
            clauses.append(f"settings differ: {printable(some(self.settings))}")
        return "; ".join(clauses)

    def _lists(self) -> dict[str, list[str]]:
        """Return in full what the notes cut short."""
        values = ((name, *map(reprlib.repr, pair)) for name, pair in self.settings.items())
        return {
            "not compared": with_kinds(self.uncompared),
            "settings that differ": ["{} is {}, expected {}".format(*each) for each in values],
            "wiring not checked": [*self.unchecked],
            "masked": [*self.masked],
            "compared whole": [*self.unmasked],
            "matched": [f"{a} with {b}{', transposed' * turned}" for a, b, turned in self.matched],
            "tied": [f"{name} is {target}" for name, target in self.tied.items()],
            "skipped entries": with_kinds(self.passed_over),
        }

    def notes(self) -> dict[str, str]:
        """Return what goes with the summary, by heading, as text that is safe to print."""
        notes = {"required": self.required, "first divergence": self.first_divergence}
        lists = self._lists()
        notes["tied"] = some(lists["tied"], _LISTED)
        if self.unmasked:
            notes |= {heading: some(lists[heading]) for heading in ("masked", "compared whole")}
        many = {kind: n for kind, n in Counter(self.passed_over.values()).items() if n > _NAMED}
        objects = [f"{count:,} ({kind})" for kind, count in many.items()]
        objects += [f"{n} ({kind})" for n, kind in self.passed_over.items() if kind not in many]
        notes["skipped entries"] = some(objects, _LISTED)
        exclude = spelled("exclude", self.is_command)
        heading = f"not compared (compare separately, or {exclude})"
        notes[heading] = some(lists["not compared"], _LISTED)
        notes["settings"] = some(lists["settings that differ"], _LISTED)
        ways = {"the graph": self.wired, "their values": len(self.matched) - self.wired}
        notes["matched"] = ", ".join(f"{count:,} by {way}" for way, count in ways.items() if count)
        notes["warning"], hints = "; ".join(self.warnings), [*self.hints]
        hints += self._tolerance_hints()
        if self.is_exact and self.settings:
            hints.append(f"to let a setting differ, give its name to {exclude}")
        if self._is_mostly_missing:
            hints.append(f"under half is too little; give {exclude} the names that need not meet")
        notes["hint"] = "; ".join(hints)
        for field, heading in _FILE_HEADINGS.items():
            actual, expected = (getattr(side, field) if side else set[str]() for side in self.files)
            names = sorted(actual & expected)
            names += [f"{name} (actual)" for name in sorted(actual - expected)]
            names += [f"{name} (expected)" for name in sorted(expected - actual)]
            notes[heading.format(exclude)] = ", ".join(names)
        return {heading: printable(text) for heading, text in notes.items() if text}

    def to_dict(self, order: str = "worst") -> JsonObject:
        """Return the result in a form that strict JSON can hold."""
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "tensors": [row.to_dict() for row in self.sorted(order)],
            **paths_of(*filter(None, self.files)),
            "required": self.required,
            "first_divergence": self.first_divergence,
            "snr_db": for_json(self.snr_db),
            "snr_db_by_kind": {kind: for_json(snr) for kind, snr in self.snr_db_by_kind.items()},
            "warnings": self.warnings,
            "hints": [*self.hints, *self._tolerance_hints()],
            **{name: {**getattr(self, name)} for name in ("tied", "passed_over", "uncompared")},
            "settings": {
                name: {"actual": _strict(actual), "expected": _strict(expected)}
                for name, (actual, expected) in self.settings.items()
            },
            "share_compared": self.share_compared,
            **{name: [*getattr(self, name)] for name in ("unchecked", "masked", "unmasked")},
            "matched": [each._asdict() for each in self.matched],
        }

    def __bool__(self) -> bool:
        raise DTypeError("a DiffResult is neither true nor false; test `result.ok`")

    def __getstate__(self) -> dict[str, object]:
        # The tensors stay behind.
        return vars(self) | {"revisits": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        # A field that is newer than the pickle takes its default.
        vars(self).update(vars(Comparison([], "")) | state)


def paths_of(*sides: Files) -> JsonObject:
    """Return the paths of the files by what became of them."""
    read, missed, skipped = (
        sorted({str(side.folder / n) for side in sides for n in getattr(side, field)})
        for field in _FILE_HEADINGS
    )
    return {"read": read, "unread": missed + skipped, "skipped": skipped}


def _strict(setting: object) -> object:
    """Return a setting as strict JSON can hold it."""
    return json.loads(json.dumps(setting, default=repr), parse_constant=lambda n: str(float(n)))


def _both(texts: Iterable[str]) -> str:
    return " vs ".join(dict.fromkeys(texts))
