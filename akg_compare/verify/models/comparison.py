"""`diff_all`: a row for every name in two containers or checkpoints."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from akg_compare.errors import OptionError
from akg_compare.progress import progress_bar
from akg_compare.verify.models import coverage, suggestions
from akg_compare.verify.models.baselines import baselines_of
from akg_compare.verify.models.containers import LeafPair, without_metadata
from akg_compare.verify.models.criteria import Criteria, Pattern, Rules, patterns_of
from akg_compare.verify.models.judging import judge
from akg_compare.verify.models.leaves import shape_of
from akg_compare.verify.models.masks import Masks, masks_of
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import BlockReader, Row, by_error, by_snr
from akg_compare.verify.models.pairing import pair_up
from akg_compare.verify.models.result import DiffResult
from akg_compare.verify.models.selection import NameFilter, renaming, require_matches, strings
from akg_compare.verify.models.sides import open_sides
from akg_compare.verify.models.streaming import blocks_of
from akg_compare.verify.tensors.profiles import with_pattern
from akg_compare.verify.tensors.report import DiffReport

# How many of the worst pairs a result keeps within reach, for its pictures.
_REVISITED = 6
# Of the failing tensors under this size, only so many of the worst are read again for regions.
_SMALL, _SEARCHED = 1 << 16, 500


def diff_all(
    actual: object,
    expected: object,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    *,
    min_snr: float | None = None,
    min_cosine: float | None = None,
    max_ulp: int | None = None,
    max_mismatch_share: float | None = None,
    baseline: object = None,
    where: object = None,
    check_dtype: bool = False,
    exact: bool = False,
    tolerances: Mapping[str, Mapping[str, float | None]] | None = None,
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

    Tensors are paired by their dotted names. Differences raise nothing: the result is a
    `DiffResult`, with a row for each name. The tolerances, the gates, `baseline`, `where` and
    `check_dtype` are as in `assert_close`. Each keyword is also an option of `akg-compare diff`.

    What passes:

    - `exact` sets both tolerances to 0, and fails settings that differ.
    - `tolerances` gives other tolerances and gates to the names that match a glob.
    - `ignore_missing` passes names that one side lacks, if half of the elements are on both.

    Which tensors are paired, in this order:

    - `strip_prefix` removes prefixes from the names of both sides.
    - `rename` maps regular expressions to their replacements, as `re.sub` takes them.
    - `include` and `exclude` are globs of the new names. `exclude` also takes settings and files.
    - `transpose` is globs of the tensors of `actual` to transpose.
    - `match_values` pairs the tensors that are left over by their values, transposed or not.

    `dequantize` first multiplies each weight by the scales that are stored beside it.

    >>> actual, expected = {"w": [1.0, 2.5], "b": [0.1]}, {"w": [1.0, 2.0], "b": [0.0]}
    >>> result = ac.diff_all(actual, expected, tolerances={"b": {"atol": 0.2}})
    >>> [(row.name, row.status) for row in result.rows]
    [('w', 'different'), ('b', 'close')]
    """
    bounds = min_snr, min_cosine, max_ulp, max_mismatch_share
    usual = Criteria.of((rtol, atol, equal_nan), bounds, check_dtype)
    if not isinstance(rename := rename or {}, Mapping):
        raise OptionError(f"rename is {rename!r}; give a dict of patterns and their replacements")
    selection = NameFilter(
        strip_prefix=strings("strip_prefix", strip_prefix),
        include=strings("include", include),
        exclude=strings("exclude", exclude),
        rename=[renaming(*each) for each in rename.items()],
        transpose=strings("transpose", transpose),
        match_values=bool(match_values),
        dequantize=bool(dequantize),
    )
    patterns = () if tolerances is None else patterns_of(tolerances)
    rest = patterns, ignore_missing, exact
    return compare(actual, expected, usual, selection, *rest, baseline=baseline, where=where)


def compare(
    actual: object,
    expected: object,
    usual: Criteria,
    selection: NameFilter,
    patterns: Sequence[Pattern] = (),
    ignore_missing: bool = False,
    exact: bool = False,
    *,
    baseline: object = None,
    where: object = None,
) -> DiffResult:
    """Compare two sides, each a container or a path."""
    if exact and (usual.rtol is not None or usual.atol is not None):
        cause = (
            "--exact sets --rtol and --atol"
            if selection.is_command
            else "exact=True sets rtol and atol"
        )
        raise OptionError(f"{cause} to 0; omit it or them")
    if exact and baseline is not None:
        cause = f"{selection.spelled('exact')} allows no error, and a baseline allows some"
        raise OptionError(f"{cause}; give one of them")
    rules = Rules(usual.changed(rtol=0.0, atol=0.0) if exact else usual, patterns)
    sides = open_sides(actual, expected, selection)
    pairs, tied, matched, passed_over, wired, unchecked = pair_up(*sides, selection)
    pairs, attributes = without_metadata(pairs)
    if not pairs:
        raise OptionError("actual and expected hold only attributes; pass their tensors")
    option = "--tolerance" if selection.is_command else "tolerances"
    require_matches(option, dict(patterns), [pair.name for pair in pairs])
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
    baselines = None
    if baseline is not None:
        known = pair_up(*open_sides(baseline, expected, selection, "baseline"), selection).pairs
        baselines = baselines_of(pairs, without_metadata(known)[0], selection.is_command)
    masks = None if where is None else masks_of(pairs, where, selection.is_command)
    result = result_of(pairs, rules, ignore_missing, any(files), baselines=baselines, masks=masks)
    # In place, so that the first divergence is not sought again.
    vars(result).update(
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
    return result


def result_of(
    pairs: Sequence[LeafPair],
    rules: Rules,
    ignore_missing: bool = False,
    shows_progress: bool = False,
    *,
    baselines: Sequence[Leaf] | None = None,
    masks: Masks | None = None,
) -> DiffResult:
    """Judge each pair by the criteria for its name."""
    keys = [rules.matching(pair.name) for pair in pairs]
    nothing = [None] * len(pairs)
    baselines, wheres = baselines or nothing, masks.each if masks else nothing
    shapes = ((shape_of(pair.actual), shape_of(pair.expected)) for pair in pairs if shows_progress)
    total = sum(math.prod(one) for one, other in shapes if one is not None and one == other)
    with progress_bar("comparing", total) as advance:
        tell = advance if shows_progress else lambda _: None
        rows = [
            judge(pair, rules.criteria[key], tell, baseline=known, where=mask)
            for pair, key, known, mask in zip(pairs, keys, baselines, wheres, strict=True)
        ]

    def reader(n: int) -> BlockReader:
        return functools.partial(blocks_of, *pairs[n][2:], baselines[n], wheres[n])

    failing = [n for n, row in enumerate(rows) if not row.ok and row.report is not None]
    failing = [n for n in failing if rows[n].counts_mismatches]
    for rank, n in enumerate(sorted(failing, key=lambda n: by_error(rows[n]))):
        if (own := rows[n].report) is not None and (rank < _SEARCHED or own.size >= _SMALL):
            rows[n] = dataclasses.replace(rows[n], report=with_pattern(own, reader(n)))
    if ignore_missing:
        excuse = functools.partial(dataclasses.replace, ok=True, problems=())
        rows = [excuse(row) if row.status.startswith("only_") else row for row in rows]
    required = _required(rules, zip(keys, rows, strict=True))
    result = DiffResult(rows, required + "; names on one side pass" * ignore_missing)
    if masks:
        measured = [(n.name, m) for n, m in zip(rows, wheres, strict=True) if n.report is not None]
        result.masked = [name for name, mask in measured if mask is not None]
        result.unmasked = [name for name, mask in measured if mask is None]
        result._padded = masks.padded
    differing = [n for n, row in enumerate(rows) if row.report is not None and row.report.unequal]
    cause = result.first_divergence
    differing.sort(key=lambda n: (rows[n].name != cause, rows[n].ok, by_snr(rows[n])))
    result.revisits = {rows[n].name: reader(n) for n in differing[:_REVISITED]}
    return result


def _required(rules: Rules, rows: Iterable[tuple[tuple[str, ...], Row]]) -> str:
    reports: dict[tuple[str, ...], list[DiffReport]] = {}
    for key, row in rows:
        reports.setdefault(key, []).extend([] if row.report is None else [row.report])
    return "; ".join(
        f"for {' and '.join(key)}, " * bool(key) + rules.criteria[key].requirement(reports[key])
        for key in sorted(reports, key=len)
    ) or rules.criteria[()].requirement([])
