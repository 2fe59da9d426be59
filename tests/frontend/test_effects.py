"""What a fused function does outside its arrays happens once a call, or it is refused."""

import collections
import contextlib
import functools
import itertools
import json
import logging
import queue
import sys
import threading
import types

import numpy as np
import pytest
import torch

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse

X = np.float32([1, -2, 3, 0.5])
CALLS = 0
NAMES_THE_LINE = r'test_effects\.py", line \d+'


class Counter:
    total = 0

    def __init__(self):
        self.count, self.array, self.tensor = 0, np.zeros(2), torch.zeros(2)

    def step(self):
        self.count += 1


class Counting(torch.nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1


class Slotted:
    __slots__ = ("count",)


def in_a_global():
    global CALLS
    CALLS += 1


def in_a_closure():
    calls = 0

    def step():
        nonlocal calls
        calls += 1

    return step, lambda: calls


def counters():
    """Yields an effect, and a function that says how often it has happened."""
    state, log, seen, lazy = {"n": 0}, [], set(), collections.defaultdict(int)
    own, slotted, ticks, line = Counter(), Slotted(), itertools.count(), queue.Queue()
    slotted.count, start, total, deep = 0, CALLS, Counter.total, {"a": [collections.deque()]}
    yield lambda: state.update(n=state["n"] + 1), lambda: state["n"]
    yield lambda: log.append(1), lambda: len(log)
    yield lambda: seen.add(len(seen)), lambda: len(seen)
    yield lambda: lazy.__setitem__("n", lazy["n"] + 1), lambda: lazy["n"]
    yield lambda: deep["a"][0].append(1), lambda: len(deep["a"][0])
    yield own.step, lambda: own.count
    yield lambda: setattr(slotted, "count", slotted.count + 1), lambda: slotted.count
    yield lambda: setattr(Counter, "total", Counter.total + 1), lambda: Counter.total - total
    yield in_a_global, lambda: CALLS - start
    yield in_a_closure()
    yield lambda: next(ticks), lambda: int(repr(ticks)[6:-1])
    yield lambda: line.put(1), line.qsize
    long, names, stack = [0] * 9999, set(), torch.nn.Sequential(Counting())
    yield functools.partial(long.append, 1), lambda: len(long) - 9999
    yield lambda: "a" in names or names.add(len(names)), lambda: len(names)
    yield lambda: stack(0), lambda: stack[0].count


@pytest.mark.parametrize("at", range(len([*counters()])))
def test_an_effect_happens_once_a_call_however_often_the_trace_runs(at):
    effect, count = [*counters()][at]

    def function(x, k, bounds):
        effect()
        if k > 0:
            x += np.zeros(len(x), x.dtype) + bounds[0]
        return x.reshape(2, 2) * 2

    fused = fuse(function)
    for calls in (1, 2, 3):
        assert_same(fused(X.copy(), 1, [calls]), (X + calls).reshape(2, 2) * 2)
        assert count() == calls


def test_output_logging_and_random_numbers_come_once_a_call(capsys, caplog):
    rng, same = np.random.default_rng(0), np.random.default_rng(0)

    @fuse
    def function(x, k):
        print("size", x.shape, k)
        logging.getLogger("fused").warning("k is %s", k)
        return x * len(x) + rng.random() if k else x

    for _ in range(2):
        assert_same(function(X, 2), X * 4 + same.random())
    assert capsys.readouterr().out == "size (4,) 2\n" * 2
    assert caplog.messages == ["k is 2"] * 2


def test_a_captured_logger_is_an_effect(caplog):
    log = logging.getLogger("fused")
    assert_unchanged(lambda x: log.warning("%s", x.shape) or x + np.zeros(x.shape), X)
    assert caplog.messages == ["(4,)"] * 2


def test_a_step_that_would_repeat_an_effect_is_refused(capsys):
    own = Counter()
    with pytest.raises(ac.TraceError, match=f"(?s)exp.*run again.*{NAMES_THE_LINE}"):
        fuse(lambda x: sys.stdout.write("once") * x * np.exp(np.arange(4)))(X)
    assert capsys.readouterr().out == "once"
    with pytest.raises(ac.TraceError, match=f"(?s)run again.*{NAMES_THE_LINE}"):
        fuse(lambda x, k: (own.tensor.add_(1), x * len(x))[1])(X, 1)
    assert own.tensor.tolist() == [1, 1]


def stores(seen):
    def to_attribute(x):
        seen.best = x.max()

    yield to_attribute
    yield lambda x: seen.items.append({"best": [x.max()]})
    yield lambda x: seen.items.append(types.SimpleNamespace(best=x.max()))
    yield lambda x: seen.line.put(x.sum())


@pytest.mark.parametrize("at", range(4))
def test_a_traced_value_is_never_left_outside(at):
    seen = types.SimpleNamespace(best=None, items=[], line=queue.Queue())
    store = [*stores(seen)][at]
    with pytest.raises(ac.TraceError, match=f"(?s)stores a traced value.*{NAMES_THE_LINE}"):
        fuse(lambda x: (store(x), x + 1)[1])(X)
    assert (seen.best, seen.items, seen.line.qsize()) == (None, [], 0)


def test_a_traced_value_is_found_wherever_it_is_left():
    kept = threading.local()
    with pytest.raises(ac.TraceError, match="stores a traced value"):
        fuse(lambda x, keep: keep("best", x.max()) or x)(X, kept.__setattr__)


def test_sizes_and_numbers_are_stored_as_they_are():
    own, state = Counter(), {"rows": 0}

    def function(x, k):
        own.count, own.last = own.count + len(x), k
        return x * k

    def watched(x):
        state["rows"] += x.shape[0]
        return x

    for _ in range(2):
        fuse(function)(X, 2.5), fuse(watched)(X)
    assert repr((own.count, own.last, state)) == "(8, 2.5, {'rows': 8})"


def test_a_print_that_is_not_reached_costs_no_trace(traces, capsys):
    fused = fuse(lambda x, k, mode: (mode == "loud" and print(k), x * np.exp(np.arange(4)) > k)[1])
    for k in (1, 2, 3):
        fused(X, k, "quiet")
    assert len(traces) == 1
    for k in (1, 1, 2):
        fused(X, k, "loud")
    assert capsys.readouterr().out == "1\n1\n2\n"


def test_torchs_random_numbers_are_drawn_once():
    def function(x, k):
        return x * torch.distributions.Normal(0.0, 1.0).sample((4,)) if k > 0 else x

    results = []
    for each in (function, fuse(function), torch.compile(fuse(function), backend="eager")):
        torch.manual_seed(0)
        results.append([each(torch.ones(4), 1).tolist() for _ in range(2)])
    assert results[0] == results[1] == results[2]


class Checker:
    def kind(self, value):
        return isinstance(value, np.ndarray) + 2 * isinstance(value, torch.nn.Parameter | float)


def test_a_method_sees_the_real_class():
    def function(x, *others):
        return [Checker().kind(each) + x for each in (x, x.max(), *others)]

    assert_unchanged(function, X, 1.5)
    with torch.no_grad():
        weight = torch.nn.Parameter(torch.ones(1))
        assert fuse(function)(weight) == function(weight)


def test_a_traced_value_is_never_printed(capsys):
    for function in (lambda x: print(x.max()) or x, lambda x: print([x]) or x):
        with pytest.raises(ac.TraceError, match=f"(?s)no text.*{NAMES_THE_LINE}"):
            fuse(function)(X)
    assert not capsys.readouterr().out


def catching(step, kind=Exception):
    def function(x):
        try:
            return x * step(x)
        except kind:
            return x * 0.5

    return function


def suppressing(x):
    with contextlib.suppress(TypeError):
        return np.sort(x)
    return x


@pytest.mark.parametrize(
    "function",
    [
        catching(np.unique, TypeError),
        catching(lambda x: 2 if x.any() else 3),
        catching(lambda x: x.tolist()[0], AttributeError),
        catching(lambda x: x.dot(x), BaseException),
        pytest.param(
            catching(lambda x: len(json.dumps(float(x.max())))),
            marks=pytest.mark.skipif(sys.gettrace(), reason="a debugger has the trace function"),
        ),
        suppressing,
    ],
)
def test_a_refusal_holds_even_if_it_is_caught(function):
    with pytest.raises(ac.TraceError, match=NAMES_THE_LINE):
        fuse(function)(X)


@pytest.mark.parametrize(
    "function",
    [
        catching(lambda x: x.mask, AttributeError),
        catching(lambda x: x.detach(), AttributeError),
        catching(lambda x: {}["key"], KeyError),
        lambda x: x if getattr(x, "mask", None) is None else -x,
        lambda x: getattr(x, "values", -x) * getattr(x, "ndim", 5),
    ],
)
def test_a_function_finds_the_attributes_that_the_array_has(function):
    assert_unchanged(function, X)


def test_one_array_under_two_names_is_one_object():
    def function(x, y):
        return x * (x is y), x * (x[:] is x), x * (np.asarray(x) is x)

    fused = fuse(function)
    for y in (X.copy(), X, X.copy(), X[:]):
        for actual, expected in zip(fused(X, y), function(X, y), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
@pytest.mark.parametrize("size", [4, 1 << 16])
def test_an_argument_that_is_also_captured_is_not_written(make, size):
    shared, holder = make(size), types.SimpleNamespace()
    holder.part = shared[:]

    def by_name(x):
        x += 1
        return x + shared

    def by_attribute(x):
        x += 1
        return x + holder.part[:1]

    for function in map(fuse, (by_name, by_attribute)):
        assert function(make(size))[0] == 3
        with pytest.raises(ac.TraceError, match=f"(?s)also a variable.*{NAMES_THE_LINE}"):
            function(shared)
    with pytest.raises(ac.TraceError, match="also a variable"):
        fuse(lambda x: x if x is shared else -x)(shared)
    assert shared[0] == 1


def test_a_write_to_a_captured_array_that_a_kernel_reads_is_refused():
    own, large = Counter(), types.SimpleNamespace(values=np.zeros(1 << 16))

    def after_reading(x, target):
        result = x + target()
        target()[0] = 5
        return result

    assert fuse(after_reading)(np.ones(2), lambda: own.array).tolist() == [1, 1]
    own.array[0] = 0
    for target in (lambda: own.tensor, lambda: large.values, lambda: own.array):
        with pytest.raises(ac.TraceError, match=f"(?s)an array that it captures.*{NAMES_THE_LINE}"):
            fuse(after_reading)(own.array if target() is own.array else target() + 1, target)
    assert own.array.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("divide", lambda x: 1 / (x - 1)),
        ("invalid", np.sqrt),
        ("invalid", lambda x: (x * np.inf).astype(int)),
        ("over", lambda x: x * 3e38),
        ("under", lambda x: x * 1e-30 * 1e-30),
    ],
)
def test_an_error_state_that_raises_is_never_ignored(kind, step):
    def inside(x):
        with np.errstate(**{kind: "raise"}):
            return step(x)

    fused = fuse(step)
    fused(X)
    with pytest.raises(FloatingPointError):
        inside(X)
    with pytest.raises(ac.TraceError, match=f"errstate has {kind}='raise'"):
        fuse(inside)(X)
    with np.errstate(**{kind: "raise"}), pytest.raises(ac.TraceError, match="errstate"):
        fused(X)
    with np.errstate(all="ignore"):
        assert_same(fused(X), step(X))


def test_steps_that_signal_nothing_run_in_any_error_state():
    with np.errstate(all="raise"):
        assert fuse(lambda x: ((x > 0.1) & ~np.isnan(x))[1:].sum())(X) == 2
        assert fuse(lambda x: (1 / x).max())(torch.zeros(2)) == np.inf
