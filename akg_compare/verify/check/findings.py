"""Checking every tensor of a checkpoint, and the verdict."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from akg_compare.errors import OptionError
from akg_compare.progress import progress_bar
from akg_compare.verify.check.census import Statistics, statistics_of
from akg_compare.verify.formats.checkpoint import Files, open_checkpoint
from akg_compare.verify.formats.quantised.scaled import dequantized, scales_in
from akg_compare.verify.formats.tensors import OpaqueTensor, StoredTensor
from akg_compare.verify.models.outcome import paths_of
from akg_compare.verify.models.selection import Named, NameFilter
from akg_compare.verify.tensors.report import Index, for_json
from akg_compare.verify.text import JsonObject, counted, printable, some, with_kinds

# Each status and its words in the verdict, from worst to best. The first four are counts.
STATUSES = {
    "nan": "with NaN",
    "inf": "with infinity",
    "overflow": "with overflow",
    "underflow": "with underflow",
    "unchecked": "not checked",
    "ok": "clean",
}
_COUNTS = tuple(STATUSES)[:4]
_RANKS = {status: rank for rank, status in enumerate(STATUSES)}
_NAMED = 10
# Dtypes with no arithmetic that cannot hold a NaN or an infinity.
_NEVER_BAD = re.compile(
    r"bytes|str(ing)?|u?int\d+|[<|]?[SU]\d+|(datetime|timedelta)64.*", re.IGNORECASE
)


class Finding(NamedTuple):
    """One tensor. There is no census of a dtype that has no arithmetic here."""

    name: str
    status: str
    dtype: str
    shape: Index
    census: Statistics | None

    @property
    def ok(self) -> bool:
        return not self.census.first_bad if self.census else bool(_NEVER_BAD.fullmatch(self.dtype))

    def to_dict(self) -> JsonObject:
        figures = self.census._asdict() if self.census else dict.fromkeys(Statistics._fields)
        index, value = figures.pop("first_bad") or (None, None)
        described = {"name": self.name, "status": self.status, "ok": self.ok, "dtype": self.dtype}
        place = {"first_bad_index": for_json(index), "first_bad_value": for_json(value)}
        return described | {"shape": list(self.shape)} | figures | place


@dataclasses.dataclass
class Findings:
    """The rows, in the checkpoint's order, and all that was not looked at."""

    path: Path
    fits: str | None
    rows: list[Finding]
    files: Files
    passed_over: dict[str, str]
    warnings: list[str]
    unread: dict[str, str]

    @property
    def ok(self) -> bool:
        return self.verdict == "OK"

    @property
    def verdict(self) -> str:
        """One of "OK", "FAILED" and "INCOMPLETE"."""
        if any(row.census and not row.ok for row in self.rows):
            return "FAILED"
        has_gaps = self.files.missed or self.unread or not all(row.ok for row in self.rows)
        return "INCOMPLETE" if has_gaps or not any(row.census for row in self.rows) else "OK"

    def worst_first(self) -> list[int]:
        """Return the rows' positions by status. Clean rows go by their largest size."""
        keys = [(_RANKS[row.status], -_badness(row)) for row in self.rows]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def summary(self) -> str:
        counts = Counter(row.status for row in self.rows)
        tally = ", ".join(f"{counts[n]:,} {words}" for n, words in STATUSES.items() if counts[n])
        target = f", cast to {self.fits}" if self.fits else ""
        return f"{self.verdict}: {counted(len(self.rows), 'tensor')}{target}: {tally}"

    def notes(self) -> dict[str, str]:
        """Return what goes with the summary, by heading, as text that is safe to print."""
        opaque = [row for row in self.rows if row.census is None]
        notes = {
            "read": ", ".join(sorted(self.files.read)) * self.path.is_dir(),
            "skipped": ", ".join(sorted(self.files.skipped)),
            "skipped entries": _some(self.passed_over),
            "not checked (no floats)": _some({n.name: n.dtype for n in opaque if n.ok}),
            "not checked (--exclude lets them pass)": _some(
                {n.name: f"no arithmetic for {n.dtype}" for n in opaque if not n.ok} | self.unread
            ),
            "warning": "; ".join(self.warnings),
            "not read (check separately, or --exclude)": ", ".join(sorted(self.files.missed)),
        }
        return {heading: printable(text) for heading, text in notes.items() if text}

    def to_dict(self) -> JsonObject:
        """Return the findings in a form that strict JSON can hold."""
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "tensors": [row.to_dict() for row in self.rows],
            "fits": self.fits,
            **paths_of(self.files),
            "passed_over": self.passed_over,
            "unchecked": self.unread,
            "warnings": self.warnings,
        }


def check(path: Path, fits: str | None, selection: NameFilter) -> Findings:
    """Count the bad values of each selected tensor of a file or a folder."""
    listing, files = open_checkpoint(path, None, selection.exclude)
    warnings = []
    if selection.dequantize:
        listing = dequantized(listing, files.folder)
    elif scales_in(listing):
        warnings.append("weights are checked without their scales; --dequantize applies them")
    named: Named = {path.stem if n is None else n: each for n, each in listing.tensors.items()}
    # A tied weight is checked once, under the name that is stored unless that is left out.
    tied = {to: n for n, to in listing.aliases.items() if n not in listing.guessed}
    named |= {n: named[to] for to, n in tied.items() if to in named and not selection.wants(to)}
    selection.require_matches("include", [*map(str, named), *tied.values()])
    if not (tensors := selection.select(named)):
        raise OptionError("--exclude leaves no tensor to check; narrow it")
    shapes = (each.layout.shape for each in tensors.values() if isinstance(each, StoredTensor))
    with progress_bar("checking", sum(map(math.prod, shapes))) as advance:
        rows = [_row(str(name), tensor, fits, advance) for name, tensor in tensors.items()]
    passed_over = {n: kind for n, kind in listing.passed_over.items() if selection.wants(n)}
    unread: dict[str, str] = {}
    for name, entry in listing.unread.items():
        if selection.wants(name):
            (passed_over if entry.is_structure else unread)[name] = entry.kind
    return Findings(path, fits, rows, files, passed_over, listing.warnings + warnings, unread)


def _row(
    name: str, tensor: StoredTensor | OpaqueTensor, fits: str | None, advance: Callable[[int], None]
) -> Finding:
    if isinstance(tensor, OpaqueTensor):
        return Finding(name, "unchecked", tensor.stored_dtype, tensor.shape, None)
    census = statistics_of(tensor, fits, advance)
    status = next((each for each, count in zip(_COUNTS, census, strict=False) if count), "ok")
    return Finding(name, status, tensor.stored_dtype, tensor.layout.shape, census)


def _badness(row: Finding) -> float:
    if row.status in _COUNTS:
        return getattr(row.census, row.status)
    return max(-row.census.min, row.census.max) if row.census and row.census.min is not None else 0


def _some(kinds: dict[str, str]) -> str:
    return some(with_kinds(kinds), _NAMED, " (see --json)")
