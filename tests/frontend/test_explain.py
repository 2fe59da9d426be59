"""`explain` says what a call does, and changes nothing that it is passed."""

import collections
import copy
import inspect
import logging
import pickle
import weakref

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import akg_compare as ac
from akg_compare.frontend.stepwise.routing import LEAST_ELEMENTS
from akg_compare.runtime import kernels

log = logging.getLogger(__name__)
SEEN, COUNT, TABLE = {"calls": 0}, 0, np.zeros(10_000)
X, LARGE = np.arange(1.0, 13).reshape(4, 3), np.arange(1.0, 2 * LEAST_ELEMENTS + 1)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def names(values):
    return [each.name for each in values]


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "find", lambda *_: pytest.fail("a kernel was asked for"))


def scaled(x, limit):
    peak = x.max()
    keep = x / peak > limit
    return keep, np.count_nonzero(keep)


def test_passes_have_the_users_names_and_lines(no_kernels):
    report = ac.fuse(scaled).explain(X, limit=0.5)
    assert isinstance(report, ac.Explanation)
    assert (report.route, report.reason, report.retraces, report.breaks) == ("whole", "", None, [])
    first, second = report.kernels
    assert (first.reads, first.stores) == ((("x", "float64", (4, 3), ""),), ())
    assert first.reduces == (("peak", "float64", (), "max"),)
    assert (first.file, first.line) == (__file__, line_of(scaled, "peak ="))
    assert names(second.reads) == ["x", "peak"]
    assert second.stores == (("keep", "bool", (4, 3), ""),)
    assert second.reduces == (("np.count_nonzero(keep)", "int64", (), "count"),)
    assert f"at test_explain.py:{first.line}\n  reads   x: float64[4, 3]\n" in str(report)


def test_a_notebook_gets_the_text_escaped(no_kernels):
    shown = ac.fuse(lambda x: x < 2).explain(X)._repr_html_()
    assert "x &lt; 2: bool[4, 3]" in shown
    assert shown.count("<") == 2


@pytest.mark.parametrize(
    "function", [lambda x: x + 1 > 2, lambda x: x > x.max(), lambda x: x[x > 2]]
)
def test_there_is_a_pass_for_each_kernel_of_the_call(function, monkeypatch):
    fused, asked, find = ac.fuse(function), [], kernels.find
    monkeypatch.setattr(kernels, "find", lambda *given: asked.append(1) or find(*given))
    report = fused.explain(X.ravel())
    assert not asked
    fused(X.ravel())
    assert len(report.kernels) == len(asked) > 0


def broken(x, weights):
    y = np.log10(x * weights["a"] + 1)
    if (y * 2).min() > 0:
        y = np.sort(y)
    return y * 2 + x


@pytest.mark.parametrize(("x", "route"), [(LARGE, "stepwise"), (LARGE[:9], "plain")])
def test_breaks_are_listed_at_any_size(x, route):
    report = ac.fuse(broken).explain(x, {"a": 2.0})
    steps = [(each.step, each.file, each.line) for each in report.breaks]
    assert steps == [(n, __file__, line_of(broken, n)) for n in ("np.log10", "np.sort")]
    assert (report.route, "262,144" in report.reason) == (route, route == "plain")
    assert report.retraces.endswith(f"test_explain.py:{line_of(broken, 'log10')}")
    first, *_, last = report.kernels
    assert (names(first.reads), names(first.stores)) == (["x"], ['x * weights["a"] + 1'])
    assert (names(last.reads), last.line) == (["y", "x"], line_of(broken, "return"))


def test_a_loop_is_printed_once():
    def halved(x):
        while x.max() > 2:
            x = np.sort(x)[:-1]

    report = ac.fuse(halved).explain(np.arange(6.0))
    assert len(report.breaks) == 3
    assert str(report).count("np.sort at") == 1
    assert ", 3 times" in str(report)


def test_small_containers_show_what_large_ones_get(no_kernels):
    fused = ac.fuse(lambda given: given["a"] * 2 + 1)
    small, large = fused.explain({"a": X}), fused.explain({"a": LARGE})
    assert (small.route, large.route) == ("plain", "whole")
    assert "too small" in small.reason
    assert names(small.kernels[0].reads) == names(large.kernels[0].reads) == ["given['a']"]


def logs(x):
    y = x + 1
    log.debug("here")
    return y


def counts(x):
    x = x + 1
    x += 1
    SEEN["calls"] += 1
    return x


def rebinds(x):
    global COUNT
    COUNT += 1
    return x + 1


def shout():
    print("here")


def prints(x):
    shout()
    return x + 1


def handles(x):
    with np.errstate(all="ignore"):
        y = x + 1
    try:
        return y
    except ValueError:
        return x


def imports(x):
    y = x + 1
    import math

    return y * math.pi


def draws(x):
    y = np.abs(x)
    return y + np.random.rand()


def looks_up(x):
    y = x + 1
    return y + TABLE[0]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("function", "words", "owner", "text"),
    [
        (logs, "reads `log`, a Logger", logs, "log.debug"),
        (counts, "`SEEN`", counts, "SEEN"),
        (rebinds, "`COUNT`", rebinds, "COUNT +="),
        (prints, "prints", shout, "print"),
        (handles, "handles exceptions", handles, "except"),
        (imports, "imports", imports, "import math"),
        (draws, "reads `np.random.rand`", draws, "np.random"),
        (looks_up, "reads `TABLE`, an array", looks_up, "TABLE"),
    ],
)
def test_the_reason_names_its_cause_and_line(function, words, owner, text, strict):
    reason = ac.fuse(function, strict=strict).explain(X.ravel()).retraces
    assert words in reason
    assert reason.endswith(f", at test_explain.py:{line_of(owner, text)}")


@pytest.mark.parametrize("strict", [False, True])
def test_an_effect_happens_once(strict):
    before = SEEN["calls"]
    ac.fuse(counts, strict=strict).explain(X.ravel())
    assert SEEN["calls"] == before + 1


def writes(x, held):
    x[x > 2] = 0
    held["items"].append(1)
    held["array"] += 1


def writes_and_branches(x, held):
    if x.sum() > 0:
        writes(x, held)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize("kind", [dict, lambda **items: collections.defaultdict(int, items)])
@pytest.mark.parametrize("function", [writes, writes_and_branches])
def test_arguments_stay_as_they_are(function, kind, make):
    x, held = make(X), kind(items=[], array=make(X))
    ac.fuse(function).explain(x, held)
    assert x.tolist() == held["array"].tolist() == X.tolist()
    assert held["items"] == []


def test_a_strict_function_raises_what_its_call_would():
    for function, given, named in [
        (broken, (X, {"a": 1.0}), {}),
        (lambda a, b: a + b, (X, X.T), {}),
        (lambda a: a > 1, (X,), {"out": np.empty(2, bool)}),
    ]:
        fused = ac.fuse(function, strict=True)
        with pytest.raises(ac.Error) as called:
            fused(*given, **named)
        with pytest.raises(type(called.value)) as explained:
            fused.explain(*given, **named)
        assert str(explained.value) == str(called.value)


class Model:
    def __init__(self, weights):
        self.weights = weights

    @ac.fuse
    def apply(self, x):
        """Weigh."""
        return x * self.weights + 1


def test_a_method_explains_for_its_own_object():
    single, double = Model(X.astype("float32")).apply, Model(X).apply
    for method, dtype in ((single, "float32"), (double, "float64")):
        report = method.explain(X)
        assert report.kernels[0].reads[1][:2] == ("self.weights", dtype)
        assert "`self`, a Model" in report.retraces


def test_a_fused_method_is_still_a_method():
    method = (model := Model(2)).apply
    assert inspect.ismethod(method)
    assert [*inspect.signature(method).parameters] == ["x"]
    assert (method.__name__, method.__doc__, method.__self__) == ("apply", "Weigh.", model)
    assert method == model.apply != Model(2).apply
    assert len({method, model.apply}) == 1
    for other in (weakref.WeakMethod(method)(), pickle.loads(pickle.dumps(method))):
        assert other(3) == 7
    assert copy.deepcopy(method).__self__.weights == 2


@pytest.mark.parametrize(
    "column",
    [pd.Series([1, None], dtype="Int64"), pa.chunked_array([[1, None], [3]]), torch.arange(3)],
    ids=type,
)
def test_columns_and_tensors(column, no_kernels):
    report = ac.fuse(lambda c: (c > 1).sum()).explain(column)
    (only,) = report.kernels
    assert report.route == "whole"
    assert only.reads[-1][:3] == ("c", "int64", (len(column),))


def test_a_column_that_is_left_to_its_library():
    report = ac.fuse(lambda c: np.log(c + 1)).explain(pd.Series([1.0, 2.0]))
    assert (report.route, report.kernels) == ("plain", [])
    assert "np.log" in report.retraces


def test_dask_computes_nothing(no_kernels):
    lazy = da.from_delayed(dask.delayed(pytest.fail)("it was computed"), (10**12,), float)
    report = ac.fuse(scaled).explain(lazy, 0.5)
    assert [each.shape for each in report.kernels] == [(10**12,)] * 2
    assert "Dask" in report.retraces
    with pytest.raises(ac.TraceError, match="log10"):
        ac.fuse(broken).explain(lazy, {"a": 1.0})


def test_a_gpu_has_its_own_passes(cuda, no_kernels):
    report = ac.fuse(lambda x: x[x > 2]).explain(cuda.put(X.ravel()))
    assert [each.reduces[0].reduction for each in report.kernels] == ["packbits", "selection"]


def test_a_function_with_no_source():
    report = ac.fuse(eval("lambda x: np.sort(x) + 1")).explain(LARGE)
    assert report.route == "plain"
    assert "source" in report.reason


def test_a_fused_callee_shows_its_own_passes():
    whole, model = ac.fuse(scaled), Model(2.0)

    def outer(x):
        return whole(np.sort(model.apply(np.log(x))), 0.5)

    report = ac.fuse(outer).explain(np.tile(LARGE, 8))
    assert [each.step for each in report.breaks] == ["np.log", "np.sort"]
    lines = [line_of(Model, "+ 1"), line_of(scaled, "peak ="), line_of(scaled, "return")]
    assert [each.line for each in report.kernels] == lines


def test_a_fused_callee_that_cannot_be_followed_is_a_break():
    strict, compiled = ac.fuse(counts, strict=True), ac.fuse(np.sort)

    def outer(x):
        return compiled(strict(x))

    before = SEEN["calls"]
    report = ac.fuse(outer).explain(LARGE)
    line = line_of(outer, "return")
    assert [(each.step, each.line) for each in report.breaks] == [("counts", line), ("sort", line)]
    assert SEEN["calls"] == before + 1


def test_a_function_with_nothing_to_fuse_is_plain():
    report = ac.fuse(lambda x: x[1:]).explain(LARGE)
    assert (report.route, report.kernels) == ("plain", [])


def test_what_only_a_trace_can_run_is_whole():
    assert ac.fuse(lambda x: x.unsqueeze(0)).explain(X).route == "whole"


def test_a_reason_with_no_line_has_the_functions():
    def gives_set(x):
        return {x.ndim}

    assert ac.fuse(gives_set).explain(X).retraces.endswith(f":{line_of(gives_set, 'def')}")
