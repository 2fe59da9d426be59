"""`diff_all`: a row for every name in two containers or checkpoints."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from akg_compare.diffing import containers
from akg_compare.diffing.containers import MISSING, Leaves
from akg_compare.diffing.criteria import Criteria, Rules, patterns_of
from akg_compare.diffing.divergence import first_divergence
from akg_compare.diffing.judging import judge, shape_of
from akg_compare.diffing.outcome import Row, by_snr
from akg_compare.diffing.result import DiffResult
from akg_compare.diffing.selection import Selection
from akg_compare.diffing.streaming import blocks_of
from akg_compare.errors import DTypeError, OptionError
from akg_compare.formats.checkpoint import Files, open_checkpoint
from akg_compare.progress import progress_bar

# How many of the worst pairs a result keeps within reach, for its pictures.
_REVISITED = 6


def diff_all(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    *,
    min_snr: float | None = None,
    min_cosine: float | None = None,
    max_ulp: int | None = None,
    max_mismatch_share: float | None = None,
    check_dtype: bool = False,
    exact: bool = False,
    tolerances: Mapping[str, Mapping[str, Any]] | None = None,
    ignore_missing: bool = False,
    strip_prefix: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
) -> DiffResult:
    """Compare every tensor of two sides, each a container or the path of a checkpoint.

    Tensors are paired by their dotted names. The keywords are those of `assert_close`, and the
    options of `akg-compare diff`. `tolerances` gives other tolerances and gates by pattern.

    >>> actual, expected = {"w": [1.0, 2.5], "b": [0.1]}, {"w": [1.0, 2.0], "b": [0.0]}
    >>> result = ac.diff_all(actual, expected, tolerances={"b": {"atol": 0.2}})
    >>> [(row.name, row.status) for row in result.rows]
    [('w', 'different'), ('b', 'close')]
    """
    if exact and (rtol is not None or atol is not None):
        raise OptionError("exact=True sets rtol and atol to 0; leave it or them away")
    usual = Criteria(*((0.0, 0.0) if exact else (rtol, atol)), equal_nan, {}, bool(check_dtype))
    usual = usual.changed(
        min_snr=min_snr,
        min_cosine=min_cosine,
        max_ulp=max_ulp,
        max_mismatch_share=max_mismatch_share,
    )
    selection = Selection.of(strip_prefix=strip_prefix, include=include, exclude=exclude)
    rules = Rules(usual, () if tolerances is None else patterns_of(tolerances))
    return compare(actual, expected, rules, selection, ignore_missing)


def compare(
    actual: Any, expected: Any, rules: Rules, selection: Selection, ignore_missing: bool
) -> DiffResult:
    """Compare two sides, each a container or a path."""
    given = {"actual": actual, "expected": expected}
    paths = {side: _path(n, side) for side, n in given.items() if isinstance(n, str | os.PathLike)}
    tensors: dict[str, Any] = {}
    files: dict[str, Files] = {}
    for side, path in paths.items():
        other = paths.get("actual" if side == "expected" else "expected")
        listing, files[side] = open_checkpoint(path, other, selection.exclude)
        tensors[side] = listing.tensors
    stored = {selection.renamed(name) for own in tensors.values() for name in own if name}
    for side in given.keys() - paths.keys():
        tensors[side] = _leaves(given[side], side, stored if paths else None, selection)
    pairs = selection.pair(tensors["actual"], tensors["expected"], len(paths))
    if not pairs:
        raise OptionError("actual and expected hold nothing to compare; pass their tensors")
    for glob in rules.unused([pair.name for pair in pairs]):
        hint = f"names look like {pairs[0].name!r}"
        option = "--tolerance" if selection.is_command else "tolerances"
        raise OptionError(f"{option} {glob!r} matches no tensor; {hint}")
    if ignore_missing and all(n.actual is MISSING or n.expected is MISSING for n in pairs):
        fix = f"try {selection.spelled('strip_prefix')}"
        raise OptionError(f"no name is on both sides, so nothing would be compared; {fix}")
    return dataclasses.replace(
        result_of(pairs, rules, ignore_missing, shows_progress=bool(paths)),
        sides=(str(paths.get("actual", "actual")), str(paths.get("expected", "expected"))),
        files=(files.get("actual"), files.get("expected")),
        is_command=selection.is_command,
    )


def result_of(
    pairs: Sequence[Leaves],
    rules: Rules,
    ignore_missing: bool = False,
    shows_progress: bool = False,
) -> DiffResult:
    """Judge each pair by the criteria for its name."""
    keys = [rules.matching(pair.name) for pair in pairs]
    shapes = ((shape_of(pair.actual), shape_of(pair.expected)) for pair in pairs if shows_progress)
    total = sum(math.prod(one) for one, other in shapes if one is not None and one == other)
    with progress_bar("comparing", total) as advance:
        tell = advance if shows_progress else lambda _: None
        rows = [judge(n, rules.criteria[key], tell) for n, key in zip(pairs, keys, strict=True)]
    if ignore_missing:
        rows = [_excused(row) if row.status.startswith("only_") else row for row in rows]
    differing = [n for n, row in enumerate(rows) if row.report is not None and row.report.unequal]
    cause = first_divergence(rows)
    differing.sort(key=lambda n: (rows[n].name != cause, rows[n].ok, by_snr(rows[n])))
    worst = differing[:_REVISITED]
    revisits = {rows[n].name: functools.partial(blocks_of, *pairs[n][2:]) for n in worst}
    required = _required(rules, zip(keys, rows, strict=True))
    if any(rules.criteria[key].ignores_tolerance for key in {*keys}):
        required += "; gates replace the given rtol and atol, unless a pattern lifts them"
    return DiffResult(
        rows, required + "; names on one side pass" * ignore_missing, revisits=revisits
    )


def _path(given: Any, side: str) -> Path:
    if not (text := os.fsdecode(given)) or "\0" in text:
        raise OptionError(f"{side} is {given!r}, which is no path; name a file or a folder")
    return Path(text)


def _leaves(value: Any, side: str, stored: set[str] | None, selection: Selection) -> dict[Any, Any]:
    if hasattr(value, "state_dict") and callable(value):
        raise DTypeError(f"{side} is a model; pass its state_dict(), or a recording of it")
    if stored is None:
        return containers.flattened(value, side, lambda _: True)
    # A file has a row for each number of a list, and none for a string.
    leaves = containers.flattened(value, side, lambda n: not n or selection.renamed(n) in stored)
    return {name: leaf for name, leaf in leaves.items() if not containers.is_plain(leaf)}


def _excused(row: Row) -> Row:
    return dataclasses.replace(row, ok=True, problems=())


def _required(rules: Rules, rows: Iterable[tuple[tuple[str, ...], Row]]) -> str:
    reports: dict[tuple[str, ...], list[Any]] = {}
    for key, row in rows:
        reports.setdefault(key, []).extend([] if row.report is None else [row.report])
    return "; ".join(
        f"for {' and '.join(key)}, " * bool(key) + rules.criteria[key].requirement(reports[key])
        for key in sorted(reports, key=len)
    ) or rules.criteria[()].requirement([])
