"""`assert_close`: `diff` as an assertion, over nested containers."""

from collections.abc import Callable
from typing import Any

from akg_compare.diffing import kernels
from akg_compare.diffing.comparison import result_of
from akg_compare.diffing.containers import Leaves, leaf_pairs
from akg_compare.diffing.criteria import Criteria, Rules
from akg_compare.diffing.judging import judge
from akg_compare.diffing.operands import Operands, plain_array, tensor
from akg_compare.diffing.outcome import Row
from akg_compare.diffing.result import DiffResult
from akg_compare.errors import Error, OptionError
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.session import read


def assert_close(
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
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `abs(actual - expected) <= atol + rtol * abs(expected)`.

    The operands are tensors or numbers, or dicts, lists, tuples, dataclasses and model outputs of
    them, up to 64 levels deep. Strings and None among them must be equal. Shapes must be the same;
    dtypes need not be, unless `check_dtype`. A tolerance left at None follows each leaf's dtypes,
    as in `diff`. The gates that are given must all hold, and replace the rule for each pair.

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
    if not has_gates and _surely_passes(actual, expected, options, check_dtype):
        return
    criteria = Criteria(*options, {}, bool(check_dtype)).changed(
        min_snr=min_snr,
        min_cosine=min_cosine,
        max_ulp=max_ulp,
        max_mismatch_share=max_mismatch_share,
    )
    pairs = list(leaf_pairs(Leaves("", "", actual, expected)))
    is_quick = not has_gates and any(pair.path for pair in pairs)
    if is_quick and all(_passes(pair, criteria) for pair in pairs):
        return
    # The message goes in the order of `actual`, and the rows in that of `expected`.
    turned = leaf_pairs(Leaves("", "", expected, actual))
    places = {pair.name: place for place, pair in enumerate(turned)}
    ordered = sorted(range(len(pairs)), key=lambda n: places.get(pairs[n].name, 0))
    result = result_of([pairs[n] for n in ordered], Rules(criteria))
    if result.ok:
        return
    rows = dict(zip(ordered, result.rows, strict=True))
    message = _message([(pair.path, rows[n]) for n, pair in enumerate(pairs)], result, criteria)
    error = AssertionError(
        msg(message) if callable(msg) else f"{msg or ''}\n{message}".lstrip("\n")
    )
    vars(error)["result"] = result
    raise error


def _surely_passes(actual: Any, expected: Any, options: tuple[Any, ...], check_dtype: Any) -> bool:
    """Try two plain tensors with a kernel that gives the verdict alone, at the memory's speed."""
    one, other = plain_array(actual), plain_array(expected)
    try:
        if one is None or other is None:
            if not (_is_on_gpu(actual) and _is_on_gpu(expected)):
                return False
            one, other = tensor(actual, "actual"), tensor(expected, "expected")
        _, _, rtol, atol, equal_nan, types = Operands.of(one, other, *options)
        if one.shape != other.shape or (check_dtype and types[0] != types[1]):
            return False
        return not read(
            kernels.any_mismatch.call(equal_nan or None, None, one, other, rtol, atol)[0]
        )
    except Error:
        # The long way reports it, with the path.
        return False


def _is_on_gpu(value: Any) -> bool:
    return kinds.place_of(value) is Place.GPU


def _passes(pair: Leaves, criteria: Criteria) -> bool:
    options = criteria.rtol, criteria.atol, criteria.equal_nan
    is_sure = _surely_passes(pair.actual, pair.expected, options, criteria.check_dtype)
    return is_sure or judge(pair, criteria).ok


def _message(rows: list[tuple[str, Row]], result: DiffResult, criteria: Criteria) -> str:
    failing = [(path, row) for path, row in rows if not row.ok]
    if not failing[0][0]:
        return _failure(failing[0][1], criteria)
    lines = [f"{len(failing):,} of {len(rows):,} leaves differ"]
    if (
        sum(row.report is not None for _, row in failing) > 1
        and result.first_divergence is not None
    ):
        lines.append(f"  first divergence: {result.first_divergence}")
    return "\n".join(lines + [f"{path}: {_failure(row, criteria)}" for path, row in failing])


def _failure(row: Row, criteria: Criteria) -> str:
    if row.report is None:
        return row.problems[0]
    if not criteria.gates and row.status != "dtype":
        return str(row.report)
    _, *details = str(row.report).splitlines()
    required = f"  {'required:':<12}{criteria.requirement([row.report])}"
    return "\n".join([f"Different: {'; '.join(row.problems)}", required, *details])
