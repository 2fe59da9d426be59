"""`ac.fuse`: how functions are called, traced and pickled, and what they refuse."""

import collections
import copy
import functools
import inspect
import math
import operator
import pickle

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.oracle import assert_same
from tests.processes import run_python
from tests.strict import fuse

X = np.arange(10, dtype="float32")
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


@fuse
def in_range(x, low, high=8.0):
    """Counts the values from `low` up to `high`."""
    return ac.count((x >= low) & (x < high))


def undecorated(x, limit):
    return x < limit


class Rules:
    limit = 3.0

    @fuse
    def below(self, x):
        return x < self.limit

    @staticmethod
    @fuse
    def static(x):
        return undecorated(x, 3.0)


def test_it_is_traced_once_for_each_signature(traces):
    @fuse
    def below(x, limit):
        return x < limit

    for x, limit in [
        (X, 3.0),
        (X[:4], 1.5),
        (X[::2], -1.0),
        (X.astype("int8"), 3.0),
        (X[None], 2.0),
    ]:
        assert_same(below(x, limit), x < limit)
    below(X, 9.0)
    assert [each[0] for each in traces] == [("float32", 1), ("int8", 1), ("float32", 2)]


def test_keywords_and_defaults():
    assert in_range(X, 2.0) == 6
    assert in_range(X, 2.0, 5.0) == 3
    assert in_range(X, low=2.0, high=5.0) == 3
    assert in_range(X, high=2.0, low=5.0) == 0
    assert in_range(high=5.0, x=X, low=2.0) == 3


def test_star_arguments_and_keyword_only_parameters():
    function = fuse(lambda *terms, scale, **more: sum(terms) * scale + more["shift"])
    assert_same(function(X, X, 1, shift=X, scale=2), (X + X + 1) * 2 + X)


def test_a_call_that_does_not_fit_the_signature_is_a_type_error():
    with pytest.raises(TypeError, match="low"):
        in_range(X)
    with pytest.raises(TypeError, match="hihg"):
        in_range(X, 1.0, hihg=2.0)


def test_it_looks_like_the_function_that_it_wraps():
    assert in_range.__name__ == "in_range"
    assert in_range.__doc__.startswith("Counts")
    assert list(inspect.signature(in_range).parameters) == ["x", "low", "high"]


def test_arguments_that_are_not_operands_choose_the_expression():
    @fuse
    def select(x, side, dtype=None):
        mask = x < 3 if side == "below" else x > 3
        return mask if dtype is None else mask.astype(dtype)

    for _ in range(2):
        assert_same(select(X, "below"), X < 3)
        assert_same(select(X, "above", None), X > 3)
        assert_same(select(X, "above", np.int8), (X > 3).astype("int8"))


def test_an_axis_may_be_an_argument():
    function = fuse(lambda x, axis, keep: ac.count(x > 2, axis, keepdims=keep))
    x = X.reshape(2, 5)
    for axis, keep in [
        (0, False),
        (1, False),
        (1, True),
        ((0, 1), False),
        (None, False),
        (0, False),
    ]:
        assert_same(function(x, axis, keep), oracle.count(x > 2, axis, keep), (axis, keep))


def test_a_tolerance_and_equal_nan_may_be_arguments():
    function = fuse(lambda x, y, within, nans: ac.equal(x, y, within, equal_nan=nans))
    x, y = np.float32([1, 1, math.nan]), np.float32([1.5, 3, math.nan])
    for within, nans in [(1.0, False), (3.0, True), (0.0, False)]:
        assert_same(function(x, y, within, nans), oracle.equal(x, y, within, nans))


def test_a_loop_count_may_be_an_argument():
    @fuse
    def doubled(x, times):
        for _ in range(times):
            x = x + x
        return x

    assert_same(doubled(X, 1), X * 2)
    assert_same(doubled(X, 3), X * 8)


def test_python_operators_in_both_directions():
    def function(x, y):
        bits = (x & y, 5 | x, x ^ 3, ~x)
        return (*bits, 2 - x, -x, +x, abs(x), 7 // y, x // y, 1 / y, 3 < x, y != x)  # noqa: SIM300

    x, y = np.int16([-9, 0, 4, 32767]), np.int16([2, -3, 4, 1])
    for result, expected in zip(fuse(function)(x, y), function(x, y), strict=True):
        assert_same(result, expected)


def test_arithmetic_among_python_scalars_stays_in_python():
    def function(x, middle, width):
        return (x >= middle - width / 2) & (x < 2**70 * width - 2**70 * width + 5), x * (
            width * 0.1
        )

    for result, expected in zip(fuse(function)(X, 0.1, 3), function(X, 0.1, 3), strict=True):
        assert_same(result, expected)


def test_a_numpy_scalar_or_array_on_the_left():
    def function(x):
        return np.float64(0.1) < x / 10, np.int8([1, 2, 3, 4, 5] * 2) * x

    for result, expected in zip(fuse(function)(X), function(X), strict=True):
        assert_same(result, expected)


def test_a_fused_function_calls_others():
    @fuse
    def outer(x):
        return in_range(x, 1.0) - in_range(x * 2, low=4.0, high=6.0) + in_range(X, 7.0)

    assert outer(X) == 7 - 1 + 1


def test_tuples():
    (one,) = fuse(lambda x: (x < 3,))(X)
    assert_same(one, X < 3)
    first, second, same, constant = fuse(lambda x: (x + 1, x + 1, x, 2.5))(X)
    assert_same(first, X + 1)
    assert_same(second, X + 1)
    assert_same(same, X)
    assert_same(constant, np.float64(2.5))
    assert not np.shares_memory(first, second)
    assert not np.shares_memory(same, X)


def test_a_named_tuple_keeps_its_names():
    sides = collections.namedtuple("sides", "below above")
    assert_same(fuse(lambda x: sides(x < 3, x > 3))(X).above, X > 3)


def test_only_the_trace_that_returns_a_named_tuple_gives_one():
    sides = collections.namedtuple("sides", "below above")
    function = fuse(lambda x: sides(x < 3, x > 3) if x.ndim == 1 else (x < 3,))
    kinds = [type(function(x)) for x in (X[None], X, X[None], X)]
    assert kinds == [tuple, sides, tuple, sides]


def test_an_unused_argument_does_not_shape_the_result():
    assert_same(fuse(lambda x, unused: x < 3)(X, np.zeros((7, 3))), X < 3)


def test_out():
    out = X >= 3
    assert fuse(undecorated)(X, limit=3.0, out=out) is out
    assert_same(out, X < 3)
    assert_same(fuse(lambda x, out: x + out)(X, out=X), X + X)


def test_a_method_sees_its_instance():
    class Filter:
        def __init__(self, limit):
            self.limit = limit

        @fuse
        def below(self, x):
            return ac.count(x < self.limit)

    one, other = Filter(3.0), Filter(5.0)
    assert (one.below(X), other.below(X)) == (3, 5)
    one.limit = 7.0
    assert one.below(X) == 7


def pickled(protocol):
    return lambda value: pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, *map(pickled, PROTOCOLS)])
def test_copies_and_pickles(duplicate):
    assert in_range(X, 2.0) == 6
    assert duplicate(in_range)(X, 2.0) == 6
    assert duplicate(duplicate(in_range))(X, 2.0) == 6
    assert_same(duplicate(fuse(undecorated))(X, 3.0), X < 3)
    assert_same(duplicate(fuse(ac.less))(X, 3.0), X < 3)
    assert_same(duplicate(Rules.below)(Rules(), X), X < 3)
    assert_same(duplicate(Rules().below)(X), X < 3)
    assert_same(duplicate(Rules.static)(X), X < 3)
    assert in_range.__wrapped__.__qualname__ == duplicate(in_range).__qualname__ == "in_range"


def test_a_pickle_that_names_the_wrapped_function_loads():
    # Protocol 4's way to say Fused(in_range.__wrapped__), which the first release wrote.
    stored = f"\x80\x04cakg_compare\nFused\n(c{__name__}\nin_range.__wrapped__\ntR."
    assert pickle.loads(stored.encode("latin-1"))(X, 2.0) == 6


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_runs_in_another_process(protocol):
    assert in_range(X, 2.0) == 6
    code = f"""
        import pickle, numpy as np
        in_range = pickle.loads({pickle.dumps(in_range, protocol)!r})
        print(in_range(np.arange(10, dtype="float32"), 2.0))
    """
    assert run_python(code) == "6"


def test_a_function_of_a_script_goes_by_name_with_pickle_and_by_value_with_cloudpickle():
    pytest.importorskip("cloudpickle")
    printed = run_python(
        """
        import pickle, cloudpickle, akg_compare as ac
        LIMIT = 3.0

        @ac.fuse(strict=True)
        def below(x, again=True):
            return below(x, False) if again else x < LIMIT

        for protocol in (2, 5):
            assert pickle.loads(pickle.dumps(below, protocol)).__wrapped__ is below.__wrapped__
            print(cloudpickle.dumps(below, protocol).hex())
        """
    )
    functions = [pickle.loads(bytes.fromhex(line)) for line in printed.split()]
    assert [function.__qualname__ for function in functions] == ["below", "below"]
    for function in functions:
        assert_same(function(X), X < 3)


def test_cloudpickle_takes_a_closure():
    cloudpickle = pytest.importorskip("cloudpickle")
    limit = 3.0
    function = fuse(lambda x: x < limit)
    function(X)
    assert_same(pickle.loads(cloudpickle.dumps(function))(X), X < 3)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: 1 if x > 0 else 0, r"ac\.where"),
        (lambda x: x > 0 and x < 1, "&"),
        (lambda x: 0 < x < 1, "&"),
        (lambda x: not x, "~"),
        (lambda x: max(x, 0), r"ac\.maximum"),
        (lambda x: x > 0 & x < 1, r"\(x > 0\) & \(x < 1\)"),
        (lambda x: np.sin(x), r"np\.sin.*before or after"),
        (lambda x: float(x), "astype"),
        (lambda x: math.sqrt(x), "before the call"),
        (lambda x: ac.less(x, 0, out=x), "pass it to the call"),
        (lambda x: None, "return a value"),
        (lambda x: {x.ndim}, "dicts, lists"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, advice):
    with pytest.raises(ac.Error, match=advice):
        fuse(function)(X)


def test_a_traced_value_cannot_be_kept_for_another_call():
    def failing(x):
        raise KeyError(lambda: x)

    with pytest.raises(KeyError) as caught:
        fuse(failing)(X)
    (kept,) = caught.value.args
    with pytest.raises(ac.TraceError, match="another call"):
        fuse(lambda x: x + kept())(X)


def test_the_functions_own_error_passes_and_leaves_it_usable():
    @fuse
    def function(x):
        if x.ndim > 1:
            raise LookupError("mine")
        return x < 3

    with pytest.raises(LookupError, match="mine"):
        function(X[None])
    assert_same(function(X), X < 3)


def chain(steps):
    def function(x):
        for step in range(steps):
            x = x * 1.001 - step / 64
        return x

    return function


def test_an_expression_of_200_operations():
    expected = chain(100)(X)
    assert len(np.unique(expected)) == len(np.unique(X))
    assert_same(fuse(chain(100))(X), expected)


@pytest.mark.exhaustive
def test_499_terms_on_int64():
    def is_listed(x):
        return ac.count(functools.reduce(operator.or_, (x == 2 * n for n in range(499))))

    assert fuse(is_listed)(np.arange(-50, 2000)) == 499


def test_a_shared_step_is_computed_once():
    def function(x):
        # As a tree this has 2**60 leaves.
        for _ in range(60):
            x = x + x
        return x

    assert_same(fuse(function)(X), X * 2.0**60)


def test_the_size_limit_is_stated_and_can_be_reached():
    # No element, so nothing is compiled.
    assert_same(fuse(chain(500))(X[:0]), X[:0])
    with pytest.raises(ac.TraceError, match=r"1000 operations; split"):
        fuse(chain(501))(X)


def test_the_limit_on_operands_is_stated_and_can_be_reached():
    function = fuse(lambda *terms: sum(terms))
    terms = [X + n for n in range(257)]
    assert_same(function(*terms[:256]), sum(terms[:256]))
    with pytest.raises(ac.TraceError, match="256"):
        function(*terms)
