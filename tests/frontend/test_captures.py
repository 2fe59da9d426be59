"""What a fused function captures: no change is missed, and plain functions are traced once."""

import builtins
import collections
import dataclasses
import enum
import functools
import gc
import itertools
import math
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import cache
from tests.oracle import assert_same
from tests.strict import fuse

X = np.arange(10, dtype="float32")
LIMIT = 3.0
THIS = sys.modules[__name__]


def undecorated(x, limit):
    return x < limit


# Each case gives a function that returns 3, and one that makes it return 7.


def a_global(monkeypatch):
    return lambda: LIMIT, lambda: monkeypatch.setattr(THIS, "LIMIT", 7.0)


def a_closure(_):
    limit = 3.0

    def change():
        nonlocal limit
        limit = 7.0

    return lambda: limit, change


def an_item(container, key):
    return lambda _: (lambda: container[key], lambda: container.__setitem__(key, 7.0))


def an_attribute(holder, changed=None):
    return lambda _: (lambda: holder.limit, lambda: setattr(changed or holder, "limit", 7.0))


def a_nested_item(_):
    settings = {"bounds": ([0.0, 3.0],)}
    return lambda: settings["bounds"][0][-1], lambda: settings["bounds"][0].append(7.0)


def a_whole_array(size):
    def case(_):
        limits = np.full(size, 3.0, "float32")
        return lambda: limits[:10], lambda: limits.fill(7.0)

    return case


def a_module_attribute(_):
    module = types.ModuleType("settings")
    module.limit = 3.0
    return an_attribute(module)(None)


def a_class_attribute(_):
    kind = type("Settings", (), {"limit": 3.0})
    return an_attribute(kind(), kind)(None)


def a_property(_):
    limits = [3.0]
    holder = type("Settings", (), {"limit": property(lambda self: limits[0])})()
    return lambda: holder.limit, lambda: limits.insert(0, 7.0)


def a_default(_):
    limits = [3.0]
    return lambda limits=limits: limits[0], lambda: limits.insert(0, 7.0)


def a_partial(_):
    limits = [3.0]
    return functools.partial(max, limits), lambda: limits.append(7.0)


def a_cached_function(_):
    limits = [3.0]
    read = functools.cache(lambda: limits[-1])
    return read, lambda: (limits.append(7.0), read.cache_clear())


def an_environment_variable(monkeypatch):
    monkeypatch.setenv("LIMIT", "3")
    return lambda: float(os.environ["LIMIT"]), lambda: monkeypatch.setenv("LIMIT", "7")


def an_attribute_of_a_named_tuples_subclass(_):
    holder = type("Settings", (collections.namedtuple("Base", "name"),), {"limit": 3.0})("x")
    return an_attribute(holder)(None)


def a_vectorised_function(_):
    limits = [3.0]
    read = np.vectorize(lambda _: limits[0])
    return lambda: float(read(0)), lambda: limits.insert(0, 7.0)


def a_record_of_an_array(_):
    table = np.array([(3.0,)], [("limit", "float32")])
    record = table[0]
    return lambda: record["limit"], lambda: table["limit"].fill(7.0)


def a_constructor(_):
    limits = [3.0]
    kind = type("Bound", (), {"__init__": lambda self: setattr(self, "value", limits[0])})
    return lambda: kind().value, lambda: limits.insert(0, 7.0)


def a_singleton(_):
    only = types.SimpleNamespace(limit=3.0)
    kind = type("Single", (type,), {"__call__": lambda cls: only})("Settings", (), {})
    return lambda: kind().limit, lambda: setattr(only, "limit", 7.0)


def replaced(attribute, make, value):
    def case(_):
        read = make()
        return read, lambda: setattr(read, attribute, value)

    return case


def a_keyword_default_changed_in_place(_):
    def read(*, limit=3.0):
        return limit

    return read, lambda: read.__kwdefaults__.update(limit=7.0)


def a_function_attribute(read_from):
    def case(_):
        def holder():
            pass

        return lambda: read_from(holder), lambda: setattr(holder, "limit", 7.0)

    return case


def with_except(holder):
    try:
        return holder.limit
    except AttributeError:
        return 3.0


def with_match(holder):
    match holder:
        case object(limit=limit):
            return limit
    return 3.0


def patched(read, holder, name):
    return lambda patch: (read, lambda: patch.setattr(holder, name, lambda *_: 7.0, raising=False))


def a_global_read_by(read):
    return lambda patch: (read, a_global(patch)[1])


def with_import():
    from tests.frontend.test_captures import LIMIT

    return LIMIT


def with_class_body():
    class Settings:
        limit = LIMIT

    return Settings.limit


def a_modules_getattr(_):
    limits, module = [3.0], types.ModuleType("numpy.settings")
    module.__getattr__ = lambda name: limits[0]
    return lambda: module.limit, lambda: limits.insert(0, 7.0)


def a_wrapper_that_looks_like_numpys(_):
    limits = [3.0]
    return functools.wraps(np.ones)(lambda: limits[0]), lambda: limits.insert(0, 7.0)


def an_enums_value(_):
    member = enum.Enum("Mode", {"LOW": [3.0]}).LOW
    return lambda: member.value[0], lambda: member.value.insert(0, 7.0)


def an_attribute_of_a_subclass(base, *arguments):
    def case(_):
        holder = type("Tagged", (base,), {})(*arguments)
        holder.limit = 3.0
        return an_attribute(holder)(None)

    return case


def a_method_of_a_floats_subclass(_):
    limits = [3.0]
    value = type("Live", (np.float64,), {"__float__": lambda self: limits[0]})(0)
    return lambda: float(value), lambda: limits.insert(0, 7.0)


def a_property_added_later(_):
    holder = type("Settings", (), {})()
    holder.limit = 3.0
    return lambda: holder.limit, lambda: setattr(type(holder), "limit", property(lambda _: 7.0))


def a_class_replaced(_):
    holder, other = (type("Settings", (), {"limit": limit})() for limit in (3.0, 7.0))
    return lambda: holder.limit, lambda: setattr(holder, "__class__", type(other))


def a_dtypes_names(_):
    dtype = np.dtype([("abc", "int8")])
    return lambda: float(len(dtype.names[0])), lambda: setattr(dtype, "names", ("abcdefg",))


def a_dtypes_metadata(_):
    dtype = np.dtype("int8", metadata={"limits": [3.0]})
    return lambda: dtype.metadata["limits"][0], lambda: dtype.metadata["limits"].insert(0, 7.0)


def the_base_of_a_view(_):
    whole = np.float32([0, 3])
    view = whole[:1]
    return lambda: view.base[1], lambda: operator.setitem(whole, 1, 7)


def numpys_error_state(_):
    return lambda: 7.0 if np.geterr()["under"] == "warn" else 3.0, lambda: np.seterr(under="warn")


@dataclasses.dataclass(slots=True)
class Slotted:
    limit: float


CAPTURES = {
    "list": an_item([3.0], 0),
    "dict": an_item({"limit": 3.0}, "limit"),
    "defaultdict": an_item(collections.defaultdict(lambda: 3.0), "limit"),
    "deque": an_item(collections.deque([3.0]), 0),
    "long list": an_item([3.0] * 5000, 4999),
    "array element": an_item(np.float32([3.0]), 0),
    "large array element": an_item(np.full(5000, 3.0, "float32"), 4999),
    "small array": a_whole_array(10),
    "large array": a_whole_array(5000),
    "namespace": an_attribute(types.SimpleNamespace(limit=3.0)),
    "slots": an_attribute(Slotted(3.0)),
    "code": replaced("__code__", lambda: lambda: 3.0, (lambda: 7.0).__code__),
    "defaults": replaced("__defaults__", lambda: lambda limit=3.0: limit, (7.0,)),
    "keyword defaults": replaced("__kwdefaults__", lambda: lambda *, a=3.0: a, {"a": 7.0}),
    "getattr": a_function_attribute(lambda holder: getattr(holder, "limit", 3.0)),
    "__dict__": a_function_attribute(lambda holder: holder.__dict__.get("limit", 3.0)),
    "except": a_function_attribute(with_except),
    "match": a_function_attribute(with_match),
    "shadowed builtin": patched(lambda: round(3.0, 1), THIS, "round"),
    "patched builtin": patched(lambda: pow(3.0, 1), builtins, "pow"),
    "patched math": patched(lambda: math.cbrt(27), math, "cbrt"),
    "patched numpy": patched(lambda: float(np.cbrt(27)), np, "cbrt"),
    "patched ac": patched(lambda: float(ac.abs(3.0)), ac, "abs"),
    "globals": a_global_read_by(lambda: globals()["LIMIT"]),
    "vars": a_global_read_by(lambda: vars(THIS)["LIMIT"]),
    "__globals__": a_global_read_by(lambda: undecorated.__globals__["LIMIT"]),
    "import": a_global_read_by(with_import),
    "class body": a_global_read_by(with_class_body),
    "generator": a_global_read_by(lambda: sum(LIMIT for _ in range(1))),
    "int subclass": an_attribute_of_a_subclass(int),
    "str subclass": an_attribute_of_a_subclass(str),
    "tuple subclass": an_attribute_of_a_subclass(tuple),
    "NumPy scalar subclass": an_attribute_of_a_subclass(np.float64, 0),
} | {
    case.__name__: case
    for case in (
        *(a_global, a_closure, a_nested_item, a_module_attribute, a_class_attribute, a_property),
        *(a_default, a_partial, a_cached_function, an_environment_variable, a_vectorised_function),
        *(an_attribute_of_a_named_tuples_subclass, a_record_of_an_array, a_constructor),
        *(a_singleton, a_keyword_default_changed_in_place, a_modules_getattr, an_enums_value),
        *(a_wrapper_that_looks_like_numpys, a_method_of_a_floats_subclass, a_property_added_later),
        *(
            a_class_replaced,
            a_dtypes_names,
            a_dtypes_metadata,
            the_base_of_a_view,
            numpys_error_state,
        ),
    )
}


@pytest.mark.parametrize("kind", CAPTURES)
def test_a_captured_value_that_changes_is_seen(kind, monkeypatch):
    read, change = CAPTURES[kind](monkeypatch)
    function = fuse(lambda x: ac.count(x < read()))
    with np.errstate(under="ignore"):
        assert [function(X), function(X)] == [3, 3]
        change()
        assert [function(X), function(X)] == [7, 7]


def test_a_change_is_seen_through_another_fused_function_and_for_every_signature():
    limits = [3.0]
    inner = fuse(lambda x: x < limits[0])
    outer = fuse(lambda x: ac.count(inner(x)))
    assert [outer(X), outer(X[None])] == [3, 3]
    limits[0] = 7.0
    assert [outer(X[None]), outer(X)] == [7, 7]


def test_a_function_passed_in_is_seen_afresh():
    function = fuse(lambda x, rule: ac.count(rule(x, 3.0)))
    assert [function(X, ac.less), function(X, ac.greater), function(X, undecorated)] == [3, 6, 3]


def test_captured_values_that_compare_equal_are_told_apart():
    factors = [0.0]
    function = fuse(lambda x: x * factors[0])
    x = np.int8([1, 2])
    for factors[0] in (0.0, -0.0, 0, False):
        assert_same(function(x), x * factors[0], factors)


def test_the_functions_own_code_is_replaced():
    function = fuse(lambda x: ac.count(x < 3))
    assert function(X) == 3
    function.__wrapped__.__code__ = (lambda x, out=7: ac.count(x < out)).__code__
    assert function(X, out=5) == 5


def test_a_name_that_is_deleted_is_missed():
    limit = 3.0
    function = fuse(lambda x: ac.count(x < limit))  # noqa: F821
    assert function(X) == 3
    del limit
    with pytest.raises(NameError, match="limit"):
        function(X)


def test_an_enum_passed_in_is_seen_afresh():
    member = enum.Enum("Mode", {"LOW": [3.0]}).LOW
    function = fuse(lambda x, mode: ac.count(x < mode.value[0]))
    assert function(X, member) == 3
    member.value[0] = 7.0
    assert function(X, member) == 7


def counting_in_a_closure():
    calls = 0

    def read():
        nonlocal calls
        calls += 1
        return calls

    return read


def counting_in_a_list():
    calls = []
    return lambda: calls.append(None) or len(calls)


@pytest.mark.parametrize(
    "make",
    [
        counting_in_a_closure,
        counting_in_a_list,
        lambda: lambda queue=[3, 2, 1]: queue.pop(),
        lambda: functools.partial(next, itertools.count(1)),
        lambda: np.random.seed(0) or (lambda: np.random.randint(10)),
    ],
)
def test_a_function_with_state_runs_once_for_each_call(make):
    read = make()
    expected = [read() for _ in range(3)]
    read = make()
    function = fuse(lambda x: ac.count(x < read()))
    assert [function(X) for _ in range(3)] == expected


def in_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def call_with_pauses(function, **actions):
    """Has another thread act when the trace first reaches the helper of each name."""

    def pause(frame, event, _):
        if event == "call" and frame.f_code.co_name in actions:
            in_a_thread(actions.pop(frame.f_code.co_name))

    sys.setprofile(pause)
    try:
        function(X)
    finally:
        sys.setprofile(None)
    assert not actions


def before():
    pass


def after():
    pass


def reading_slowly(read):
    return fuse(lambda x: ac.count(x < (before(), read(), after())[1]))


@pytest.fixture(params=["global", "list", "array", "attribute"])
def shared(request, monkeypatch):
    """A function that reads a limit of 3, and one that sets the limit."""
    items, array, space = [LIMIT], np.float32([LIMIT]), types.SimpleNamespace(limit=LIMIT)
    return {
        "global": (lambda: LIMIT, functools.partial(monkeypatch.setattr, THIS, "LIMIT")),
        "list": (lambda: items[0], functools.partial(operator.setitem, items, 0)),
        "array": (lambda: array + 0, array.fill),
        "attribute": (lambda: space.limit, functools.partial(setattr, space, "limit")),
    }[request.param]


def test_another_thread_changes_a_value_that_the_trace_has_read(shared):
    read, assign = shared
    function = reading_slowly(read)
    call_with_pauses(function, after=lambda: assign(7.0))
    assert function(X) == 7


@pytest.mark.parametrize("is_back_in_time", [False, True])
def test_another_thread_changes_a_value_and_changes_it_back(shared, is_back_in_time):
    read, assign = shared
    function, restore = reading_slowly(read), functools.partial(assign, LIMIT)
    call_with_pauses(
        function, before=lambda: assign(7.0), after=restore if is_back_in_time else after
    )
    restore()
    assert function(X) == 3


def test_two_threads_trace_two_signatures_around_a_change(shared):
    read, assign = shared
    function, counts = reading_slowly(read), []
    call_with_pauses(function, after=lambda: (assign(7.0), counts.append(function(X[None]))))
    assert [*counts, function(X), function(X[None])] == [7, 7, 7]


def halved(x, times=1, *, by=2):
    if times < 0:
        raise ValueError("times is negative")
    return halved(x / by, times - 1) if times else x


fused_helper = fuse(undecorated)
SETTINGS = {"limits": [1.0, (2, np.float32(3))], "dtype": np.dtype("int8"), "rule": undecorated}
WEIGHTS, OPTIONS = np.ones(10, "float32"), types.SimpleNamespace(limit=3.0)
PLAIN = {
    "operators": lambda x: ac.where(ac.isnan(x), 0, x) < LIMIT,
    "numpy": lambda x: np.less(x, np.float32(np.sqrt(9)) + np.finfo(x.dtype).eps * np.sum([0])),
    "math": lambda x: x < math.floor(math.pi),
    "builtins": lambda x: sum(abs(x) for _ in range(1)) < len(x.dtype.name[:3]),
    "functools": lambda x: functools.reduce(operator.or_, [x < 3]),
    "helper": lambda x: halved(x) < 1.5,
    "partial": functools.partial(undecorated, limit=3.0),
    "fused": lambda x: fused_helper(x, LIMIT),
    "containers": lambda x: SETTINGS["rule"](x, SETTINGS["limits"][1][1]),
    "array": lambda x: x < 3 * WEIGHTS,
    "attribute": lambda x: x < OPTIONS.limit,
}


@pytest.mark.parametrize("kind", PLAIN)
def test_a_plain_function_is_traced_once(kind, traces):
    body = PLAIN[kind]
    function = fuse(lambda x: body(x))
    expected = body(X)
    traces.clear()
    for _ in range(3):
        assert_same(function(X), expected)
    assert len(traces) == 1


def test_a_function_that_reads_torchs_limits_is_traced_whole():
    torch = pytest.importorskip("torch")

    def additive(keep):
        zeros = torch.zeros(keep.shape, dtype=torch.bfloat16)
        return zeros.masked_fill(~keep, torch.finfo(zeros.dtype).min), torch.iinfo(torch.int8).max

    keep, function = torch.arange(5) < 3, ac.fuse(additive)
    assert "is traced whole" in str(function.explain(keep))
    torch.testing.assert_close(function(keep), additive(keep), rtol=0, atol=0)


def test_tracing_again_compiles_nothing(monkeypatch):
    limits = collections.deque([3.0])
    function = fuse(lambda x: ac.count(x < limits[0]))
    assert function(X) == 3
    monkeypatch.delattr(cache, "fetch")
    for limits[0] in (1.0, 2.0, 7.0):
        assert function(X) == limits[0]


@pytest.mark.parametrize("is_passed_in", [False, True])
def test_tracing_again_keeps_no_earlier_arrays(is_passed_in):
    arrays = []

    def make():
        arrays.append(weakref.ref(array := np.full(10, 3, "float32")))
        return array

    function = fuse(lambda x, make=make: ac.count(x < make()))
    # The collector runs too seldom to be relied on for large arrays.
    gc.disable()
    try:
        counts = [function(X, make) if is_passed_in else function(X) for _ in range(4)]
        assert (counts, [each() for each in arrays[:3]]) == ([3] * 4, [None] * 3)
    finally:
        gc.enable()
