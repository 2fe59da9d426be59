"""The row for one pair of leaves, whatever they are."""

import datetime
import re
import reprlib
from collections.abc import Callable

from akg_compare.api.extension import frames, items, may_be_annotated
from akg_compare.errors import DTypeError, Error, FormatError, LabelError, ShapeError
from akg_compare.verify.formats.tensors import OpaqueTensor, StoredTensor
from akg_compare.verify.models import containers, objects
from akg_compare.verify.models.containers import MISSING, LeafPair
from akg_compare.verify.models.criteria import Criteria
from akg_compare.verify.models.leaves import shape_of
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import Row, Side
from akg_compare.verify.models.streaming import measure_stored
from akg_compare.verify.tensors.operands import is_too_long
from akg_compare.verify.tensors.report import DiffReport

_TIMES = (datetime.date, datetime.timedelta)
_LONG = re.compile(r"int\d{3,}")
# Long enough for a time with its zone.
_SHORT = reprlib.Repr()
_SHORT.maxother = 80


def judge(
    pair: LeafPair,
    criteria: Criteria,
    advance: Callable[[int], None] = lambda _: None,
    **beside: Leaf,
) -> Row:
    """Compare the leaves. `advance` is told of the elements as they are done.

    `beside` has the pair's `baseline` and `where`.
    """
    name, path, actual, expected = pair
    try:
        found = _compared(actual, expected, criteria, advance, **beside)
    except Error as error:
        if not path or isinstance(error, FormatError):
            raise
        raise type(error)(f"at {path}: {error}") from None
    if not isinstance(found, DiffReport):
        status, problem = found
        if criteria.check_dtype and not problem and (problem := _other_type(actual, expected)):
            status = "dtype"
        own = (problem,) if problem else ()
        return Row(name, status, not problem, _side(actual), _side(expected), None, own)
    one = actual.stored_dtype if isinstance(actual, StoredTensor) else found.actual_dtype
    other = expected.stored_dtype if isinstance(expected, StoredTensor) else found.expected_dtype
    sides = Side(one, found.shape), Side(other, found.shape)
    problems = criteria.problems(found)
    status = "different" if problems else "close" if found.unequal else "same"
    if criteria.check_dtype and one != other:
        status = "dtype"
        problems = (f"dtype {one}, expected {other}", *problems)
    required = criteria.gates, criteria.holds_tolerance or found.by_baseline
    return Row(name, status, not problems, *sides, found, problems, *required)


def _compared(
    actual: Leaf,
    expected: object,
    criteria: Criteria,
    advance: Callable[[int], None],
    **beside: Leaf,
) -> DiffReport | tuple[str, str | None]:
    """Return a report, or else the status and what is wrong."""
    if actual is MISSING:
        return "only_expected", "only in expected"
    if expected is MISSING:
        return "only_actual", "only in actual"
    if int in (type(actual), type(expected)):
        actual, expected = _as_integer(actual), _as_integer(expected)
    shapes = shape_of(actual), shape_of(expected)
    if None in shapes:
        for side, leaf in ("actual", actual), ("expected", expected):
            if isinstance(leaf, objects.HiddenState):
                if leaf.mark is None or not (type(actual) is type(expected) and actual == expected):
                    raise objects.refusal(leaf, side)
                return _verdict(None)
        is_long = type(actual) is type(expected) and any(map(is_too_long, (actual, expected)))
        if is_long or (containers.is_plain(actual) and containers.is_plain(expected)):
            is_same = (actual is None) == (expected is None) and actual == expected
            values = f"{_SHORT.repr(actual)}, expected {_SHORT.repr(expected)}"
            return _verdict(None if is_same else values)
        if any(containers.is_plain(n) or containers.is_record(n) for n in (actual, expected)):
            kinds = (
                "tensor" if isinstance(each, StoredTensor | OpaqueTensor) else type(each).__name__
                for each in (actual, expected)
            )
            return _verdict("type {}, expected {}".format(*kinds))
        if actual is expected and callable(actual):
            return _verdict(None)
        for side, leaf in ("actual", actual), ("expected", expected):
            if not containers.is_tensor(leaf):
                raise objects.refusal(leaf, side)
    elif shapes[0] != shapes[1]:
        return "shape", f"shape {shapes[0]}, expected {shapes[1]}"
    if isinstance(actual, OpaqueTensor) or isinstance(expected, OpaqueTensor):
        return _verdict(_unequal_bytes(actual, expected, advance))
    if may_be_annotated(actual) and None not in (
        both := [*map(items.items_of, (actual, expected))]
    ):
        problem = containers.clash(actual, expected) or _unequal_items(*both, criteria=criteria)
        return _verdict(problem)
    try:
        options = criteria.rtol, criteria.atol, criteria.equal_nan
        return measure_stored(actual, expected, options, advance, **beside)
    except ShapeError as error:
        has_extras = any(each is not None for each in beside.values())
        if has_extras and None not in shapes and not isinstance(error, LabelError):
            # The two sides have one shape, so it is the baseline or the mask that does not fit.
            raise
        return "different" if isinstance(error, LabelError) else "shape", str(error)


def _as_integer(leaf: object) -> Leaf:
    """Return a pickle's integer of over 64 bits as Python's, and any other leaf as it is."""
    if isinstance(leaf, OpaqueTensor) and not leaf.shape and _LONG.fullmatch(leaf.stored_dtype):
        return int.from_bytes(leaf.data.whole().tobytes(), "little", signed=True)
    return leaf


def _verdict(problem: str | None) -> tuple[str, str | None]:
    return "different" if problem else "same", problem


def _side(leaf: object) -> Side | None:
    if leaf is MISSING:
        return None
    shape = shape_of(leaf)
    if isinstance(leaf, StoredTensor | OpaqueTensor):
        return Side(leaf.stored_dtype, shape)
    dtype = getattr(leaf, "dtype", None) if shape is not None else None
    return Side(type(leaf).__name__ if dtype is None else str(dtype).removeprefix("torch."), shape)


def _unequal_bytes(actual: Leaf, expected: Leaf, advance: Callable[[int], None]) -> str | None:
    one, other = (getattr(_side(each), "dtype", None) for each in (actual, expected))
    if one != other or not all(isinstance(each, OpaqueTensor) for each in (actual, expected)):
        opaque = one if isinstance(actual, OpaqueTensor) else other
        return f"dtype {one}, expected {other}, and {opaque} is compared only with its own bytes"
    if (size := shape_of(actual.data)) != shape_of(expected.data) or size is None:
        return f"{actual.data.layout.extent:,} bytes, expected {expected.data.layout.extent:,}"
    report = measure_stored(actual.data, expected.data, (None, None, False), advance)
    return None if report.ok else f"{report.mismatches:,} of {size[0]:,} bytes differ"


def _other_type(*pair: object) -> str | None:
    """Compare the types of two columns that are not numbers. Each library has its own names."""
    if len({*map(frames.library_of, pair)}) > 1:
        return None
    one, other = (str(getattr(each, "dtype", getattr(each, "type", ""))) for each in pair)
    return None if one == other else f"dtype {one}, expected {other}"


def _is_close(actual: object, expected: object, criteria: Criteria) -> bool:
    """The items of a column are compared as any other leaves are, but times must be equal."""
    if type(actual) is type(expected) and (type(actual) is int or containers.is_plain(actual)):
        return bool(actual == expected)
    for pair in containers.leaf_pairs(LeafPair("", "", actual, expected), _item):
        if isinstance(pair.actual, objects.Metadata):
            continue
        if any(isinstance(each, _TIMES) for each in pair[2:]):
            is_close = all(isinstance(n, _TIMES) for n in pair[2:]) and pair.actual == pair.expected
        else:
            try:
                is_close = judge(pair, criteria).ok
            except DTypeError:
                # A column may hold anything that has an `==`, such as shapes or long integers.
                if not isinstance(is_close := actual == expected, bool):
                    raise
                return is_close
        if not is_close:
            return False
    return True


def _item(value: object) -> Leaf:
    return items.exact(objects.opened(value))


def _unequal_items(*sides: Leaf, criteria: Criteria) -> str | None:
    actual, expected = sides
    if len(actual) != len(expected):
        return f"shape ({len(actual)},), expected ({len(expected)},)"
    places = [at for at, got in enumerate(actual) if not _is_close(got, expected[at], criteria)]
    if not places:
        return None
    got, wanted = (_SHORT.repr(each[places[0]]) for each in sides)
    count = f"{len(places):,} of {len(actual):,} items differ"
    return f"{count}; at {places[0]}: {got}, expected {wanted}"
