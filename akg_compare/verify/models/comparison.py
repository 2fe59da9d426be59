"""`diff_all`: a row for every name in two containers or checkpoints."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from akg_compare.errors import OptionError
from akg_compare.progress import progress_bar
from akg_compare.verify.models import coverage, suggestions
from akg_compare.verify.models.containers import Leaves, without_notes
from akg_compare.verify.models.criteria import Criteria, Rules, patterns_of
from akg_compare.verify.models.divergence import first_divergence
from akg_compare.verify.models.judging import judge
from akg_compare.verify.models.leaves import shape_of
from akg_compare.verify.models.outcome import Row, by_snr
from akg_compare.verify.models.pairing import pair_up
from akg_compare.verify.models.result import DiffResult
from akg_compare.verify.models.selection import Selection, renaming, strings
from akg_compare.verify.models.sides import open_sides
from akg_compare.verify.models.streaming import blocks_of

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
    rename: Mapping[str, str] | None = None,
    transpose: str | Sequence[str] = (),
    match_values: bool = False,
    dequantize: bool = False,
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
        raise OptionError("exact=True sets rtol and atol to 0; omit it or them")
    usual = Criteria(*((0.0, 0.0) if exact else (rtol, atol)), equal_nan, {}, bool(check_dtype))
    usual = usual.changed(
        min_snr=min_snr,
        min_cosine=min_cosine,
        max_ulp=max_ulp,
        max_mismatch_share=max_mismatch_share,
    )
    if not isinstance(rename := rename or {}, Mapping):
        raise OptionError(f"rename is {rename!r}; give a dict of patterns and their replacements")
    selection = Selection(
        strip_prefix=strings("strip_prefix", strip_prefix),
        include=strings("include", include),
        exclude=strings("exclude", exclude),
        rename=[renaming(*each) for each in rename.items()],
        transpose=strings("transpose", transpose),
        match_values=bool(match_values),
        dequantize=bool(dequantize),
    )
    rules = Rules(usual, () if tolerances is None else patterns_of(tolerances))
    return compare(actual, expected, rules, selection, ignore_missing, exact)


def compare(
    actual: Any,
    expected: Any,
    rules: Rules,
    selection: Selection,
    ignore_missing: bool = False,
    exact: bool = False,
) -> DiffResult:
    """Compare two sides, each a container or a path."""
    sides = open_sides(actual, expected, selection)
    pairs, tied, matched, passed_over, wired, unchecked = pair_up(*sides, selection)
    pairs, attributes = without_notes(pairs)
    if not pairs:
        raise OptionError("actual and expected hold only attributes; pass their tensors")
    for glob in rules.unused([pair.name for pair in pairs]):
        hint = f"names look like {pairs[0].name!r}"
        option = "--tolerance" if selection.is_command else "tolerances"
        raise OptionError(f"{option} {glob!r} matches no tensor; {hint}")
    if ignore_missing and all(pair.is_lone for pair in pairs):
        fix = suggestions.for_names(pairs, selection) or selection.spelled("rename")
        raise OptionError(f"no name is on both sides, so nothing would be compared; try {fix}")
    files, listings = (sides[0].files, sides[1].files), (sides[0].listing, sides[1].listing)
    equal, uncompared = coverage.unread_entries(*listings, selection)
    is_guess = unchecked and selection.match_values and any(each.uses for each in listings)
    if is_guess and not selection.excludes("wiring"):
        uncompared["wiring"] = "the graph does not show where some tensors belong"
    # The other side may well hold the same, in a form that can be read.
    pairs = [pair for pair in pairs if pair.name not in uncompared or not pair.is_lone]
    result = result_of(pairs, rules, ignore_missing, shows_progress=any(files))
    return dataclasses.replace(
        result,
        sides=(sides[0].title, sides[1].title),
        files=files,
        is_command=selection.is_command,
        tied=tied,
        matched=matched,
        wired=wired,
        unchecked=unchecked,
        passed_over=passed_over | equal,
        uncompared=uncompared,
        settings=coverage.other_settings(*listings, selection) | attributes,
        is_exact=bool(exact),
        share_compared=coverage.share_compared(result.rows) if ignore_missing else None,
        cautions=[*dict.fromkeys(each for side in sides for each in side.listing.warnings)],
        hints=suggestions.for_all(pairs, result.rows, sides, selection),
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
    return DiffResult(
        rows, required + "; names on one side pass" * ignore_missing, revisits=revisits
    )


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
