"""`assert_close`: `diff` as an assertion, over nested containers and files."""

import os
from collections.abc import Callable, Mapping

from akg_compare.api.extension import Place, are_plain_on_gpu, place_of, plain_array
from akg_compare.errors import Error, OptionError, warn
from akg_compare.verify.formats import fnuz
from akg_compare.verify.formats.mapping import TensorMapping
from akg_compare.verify.formats.registry import format_of
from akg_compare.verify.models import objects
from akg_compare.verify.models.baselines import baselines_of
from akg_compare.verify.models.comparison import compare, result_of
from akg_compare.verify.models.containers import LeafPair, is_plain, leaf_pairs, without_metadata
from akg_compare.verify.models.criteria import Criteria, Rules
from akg_compare.verify.models.judging import judge
from akg_compare.verify.models.masks import Masks, masks_of
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import Row
from akg_compare.verify.models.recording import is_export
from akg_compare.verify.models.result import DiffResult
from akg_compare.verify.models.selection import NameFilter
from akg_compare.verify.tensors import fast_paths
from akg_compare.verify.tensors.operands import Operands, Tolerance, tensor
from akg_compare.verify.tensors.report import laid_out
from akg_compare.verify.text import printable

# The notes that say nothing of what is wrong.
_ROUTINE = ("required", "first divergence", "read")


def assert_close(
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
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `abs(actual - expected) <= atol + rtol * abs(expected)`.

    The operands are tensors or numbers, or dicts, lists, tuples, dataclasses and model outputs of
    them, up to 64 levels deep. Strings and None among them must be equal. Shapes must be the same;
    dtypes need not be, unless `check_dtype`. A tolerance left at None follows each leaf's dtypes,
    as in `diff`. The gates that are given must all hold, and replace the default tolerances:

    - `min_snr` is the lowest signal-to-noise ratio, in dB.
    - `min_cosine` is the lowest cosine between the two tensors.
    - `max_ulp` is the most steps of the narrower dtype between a pair.
    - `max_mismatch_share` is the share of pairs, 0 to 1, that may be outside the tolerance.

    `baseline` is the same computation in the same precision, known to be right, with the names and
    shapes of the others. A tensor's RMSE may then be 2 times the baseline's, and its largest error
    4 times. The gates hold too, but the tolerances decide only where the baseline is exact.

    `where` is true, or 1, for the pairs to compare. In containers and files it applies to each
    tensor whose leading axes it fits, as an attention mask does. A dict gives masks by glob.

    An operand that is a path stands for the checkpoint there, as in `diff_all`.

    The message reports every leaf that fails, by its path. `msg` goes before it, or is a function
    that rewrites it. The error's `result` is a `DiffResult`.

    >>> ac.assert_close({"w": [1.0, 2.0]}, {"w": [1.0, 2.0 + 1e-9]})
    >>> ac.assert_close([1.0, 2.01], [1.0, 2.0], min_snr=40)
    >>> ac.assert_close({"w": [1.0], "step": 3}, {"w": [1.0, 2.0]})
    Traceback (most recent call last):
    AssertionError: 2 of 2 leaves differ
    ['w']: shape (1,), expected (2,)
    ['step']: only in actual
    """
    __tracebackhide__ = True
    if not (msg is None or isinstance(msg, str) or callable(msg)):
        raise OptionError(f"msg is {msg!r}; give a string, or a function of the message")
    options = rtol, atol, equal_nan
    has_gates = not (min_snr is min_cosine is max_ulp is max_mismatch_share is None)
    is_bare = not has_gates and baseline is None and where is None
    if is_bare and _surely_passes(actual, expected, options, check_dtype):
        return
    bounds = min_snr, min_cosine, max_ulp, max_mismatch_share
    criteria = Criteria.of(options, bounds, check_dtype)
    is_stored = isinstance(baseline, str | os.PathLike | TensorMapping)
    if are_files := is_stored or _are_files(actual, expected):
        result = compare(actual, expected, criteria, NameFilter(), baseline=baseline, where=where)
        rows = [(f"[{row.name!r}]", row) for row in result.rows]
    else:
        result, rows = _compare_in_memory(actual, expected, criteria, baseline, where)
    has_notes = are_files or result.settings or result.unmasked or baseline is not None
    notes = result.notes() if has_notes else {}
    told = [f"{heading}: {text}" for heading, text in notes.items() if heading not in _ROUTINE]
    if result.ok:
        for heading in filter(notes.__contains__, ("settings", "warning")):
            warn(f"{heading}: {notes[heading]}".removeprefix("warning: "), UserWarning)
        return
    lines = [_message(rows, result, criteria), *told]
    if any("hint" in heading or "exclude=" in heading for heading in notes):
        lines.append("ac.diff_all takes these options, and its result has .ok")
    message = "\n".join(lines)
    error = AssertionError(
        msg(message) if callable(msg) else f"{msg or ''}\n{message}".lstrip("\n")
    )
    vars(error)["result"] = result
    raise error


def _are_files(actual: Leaf, expected: Leaf) -> bool:
    """A string is a path if it names a file, and so does the other side or that is no string."""

    def is_file(value: object) -> bool:
        is_named = isinstance(value, str) and os.path.exists(value)
        # The recording of an export is paired as a file is.
        return is_named or isinstance(value, os.PathLike | TensorMapping) or is_export(value)

    pair = actual, expected
    if all(isinstance(each, str) for each in pair):
        # A label such as "test" may happen to name a folder.
        is_one_word = actual == expected and os.sep not in actual and not format_of(actual)
        return not is_one_word and all(map(is_file, pair))
    return any(map(is_file, pair)) and all(
        is_file(each) or isinstance(each, str) or not is_plain(each) for each in pair
    )


def _compare_in_memory(
    actual: Leaf, expected: object, criteria: Criteria, baseline: object, where: object
) -> tuple[DiffResult, list[tuple[str, Row]]]:
    """Return the result, and each row with its path. Those of a pass may be left out."""
    seen: dict[int, tuple[object, object]] = {}

    def opened(value: object) -> Leaf:
        # A stream can be read only once.
        if id(value) not in seen:
            seen[id(value)] = value, objects.opened(value)
        return seen[id(value)][1]

    pairs, settings = without_metadata(leaf_pairs(LeafPair("", "", actual, expected), opened))
    is_nested = any(pair.path for pair in pairs)
    is_quick = is_nested and not criteria.gates and baseline is None and where is None
    if is_quick and all(_passes(pair, criteria) for pair in pairs):
        return DiffResult([], "", settings=settings), []
    # The message goes in the order of `actual`, and the rows in that of `expected`.
    turned = leaf_pairs(LeafPair("", "", expected, actual), opened)
    places = {pair.name: place for place, pair in enumerate(turned)}
    ordered = sorted(range(len(pairs)), key=lambda n: places.get(pairs[n].name, 0))
    own, baselines, masks = [pairs[n] for n in ordered], None, None
    if baseline is not None:
        known, _ = without_metadata(leaf_pairs(LeafPair("", "", baseline, expected), opened))
        baselines = baselines_of(own, known)
    if where is not None:
        # One pair takes any mask that `diff` takes, wherever it is.
        is_direct = not is_nested and not isinstance(where, str | os.PathLike | Mapping)
        masks = Masks([where]) if is_direct else masks_of(own, where)
    result = result_of(own, Rules(criteria), baselines=baselines, masks=masks)
    result.settings = settings
    rows = dict(zip(ordered, result.rows, strict=True))
    return result, [(pair.path, rows[n]) for n, pair in enumerate(pairs)]


def _surely_passes(actual: Leaf, expected: Leaf, options: Tolerance, check_dtype: bool) -> bool:
    """Try two plain tensors with a kernel that gives the verdict alone, at memory bandwidth."""
    try:
        if (one := plain_array(actual)) is None or (other := plain_array(expected)) is None:
            if are_plain_on_gpu(actual, expected):
                one, other = actual, expected
            elif _is_on_gpu(actual) and _is_on_gpu(expected):
                one, other = tensor(actual, "actual"), tensor(expected, "expected")
            else:
                return False
        pair = Operands.of(one, other, options)
        if one.shape != other.shape or (check_dtype and pair.dtypes[0] != pair.dtypes[1]):
            return False
        return fast_paths.passes(pair)
    except Error:
        # The full comparison raises it again, with the path.
        return False


def _is_on_gpu(value: object) -> bool:
    """Whether a kernel can read it there as it is."""
    return place_of(value) is Place.GPU and not fnuz.name_of(value)


def _passes(pair: LeafPair, criteria: Criteria) -> bool:
    options = criteria.rtol, criteria.atol, criteria.equal_nan
    is_sure = _surely_passes(pair.actual, pair.expected, options, criteria.check_dtype)
    return is_sure or judge(pair, criteria).ok


def _message(rows: list[tuple[str, Row]], result: DiffResult, criteria: Criteria) -> str:
    failing = [(path, row) for path, row in rows if not row.ok]
    if not failing:
        return result.summary()
    if not failing[0][0]:
        return _failure(failing[0][1], criteria)
    lines = [f"{len(failing):,} of {len(rows):,} leaves differ"]
    measured = sum(row.report is not None for _, row in failing)
    if measured > 1 and result.first_divergence is not None:
        lines.append(f"  first divergence: {printable(result.first_divergence)}")
    return "\n".join(lines + [f"{path}: {_failure(row, criteria)}" for path, row in failing])


def _failure(row: Row, criteria: Criteria) -> str:
    if row.report is None:
        return row.problems[0]
    if not criteria.gates and row.status != "dtype":
        return str(row.report)
    details = {"required": criteria.requirement([row.report])}
    details |= row.report.details(row.counts_mismatches)
    return laid_out(f"Different: {'; '.join(row.problems)}", details)
