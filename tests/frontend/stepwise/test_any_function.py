"""A function that cannot be traced whole gives what it gives without the decorator."""

import contextlib
import dataclasses
import logging
import pickle
import tempfile
import tracemalloc
import warnings

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.stepwise import recording, routing
from akg_compare.frontend.stepwise.tapes import Break, Progress
from tests.frontend import corpus, unchanged
from tests.frontend.unchanged import assert_alike, like, mapped

X = np.float32([3, -1, 0.5, 8, -0.0, 2, 7, 1])
LOG = logging.getLogger(__name__)


def assert_unchanged(function, *arguments, fused=None, **options):
    unchanged.assert_unchanged(function, *arguments, fused=fused or ac.fuse(function), **options)


def events(function, *arguments):
    routing.observed(function, mapped(like, arguments), {}, (found := []).append)
    return [each.step if isinstance(each, Break) else "pass" for each in found]


def branches(x):
    if (x * 2).min() < 0:
        x = x - x.min()
    top = (x + 1).max()
    return x / top > 0.5 if top != 0 and (x > 1).any() else x


def halves(x):
    changed = x > 1
    while changed.any():
        new = np.where(x > 1, x / 2, x)
        changed, x = new != x, new
    return x


def breaks(x):
    level = np.log10(np.abs(x) + 1)
    return (level > 0.3) & (x < 8)


def power_in_the_middle(x):
    return (np.abs(x) + 1) ** 0.3 * 2 > 3


def sized_by_the_data(x):
    return np.sort(x)[: int((x > 1).sum())] * 2 + 1


def writes_between(x):
    before = x * 2 + 1
    x.sort()
    x[0] = 9
    return before, x * 2 + 1


def aliases(x):
    y = x * 2 + 1
    same, view = y, y[1:]
    same += 1
    np.sort(x)
    y[y > 5] = 0
    view[0] = -7
    return y, same, view, y is same


def scalar_alias(x):
    total = (x > 1).sum()
    kept = total
    total += 1
    return np.sort(x), kept, total


def writes_through_a_lazy_view(x):
    part = np.asarray(x[:, None] + 0)[:, 0]
    own = x.reshape(2, (x == x).size // 2)
    own += 1
    return part, x[0], np.sort(x)


def positional_out(x):
    y = x * 2 + 1
    np.clip(y, 0, 5, x)
    np.add(x, 1, x)
    return y - x, np.sort(x)


def handles(x):
    y = z = None
    try:
        y = x * 2 + 1
        z = y + x[:3]
    except ValueError:
        y = y - 1
    with contextlib.suppress(ValueError):
        y = y * 2 + 1
        y = y[:3] * 2 + y
    return y, z


class Frames:
    def __init__(self, x):
        self.buffer, self.__scale = x, 2

    @property
    def next(self):
        self.buffer += 1
        return self.buffer

    def step(self, x):
        first = self.next * 2 + x
        self.best = (self.next * self.__scale - first).max()
        return first * 2 > 3


class Scaled(Frames):
    def step(self, x):
        return super().step(x * 2 + 1)


def with_a_property(x):
    frames = Scaled(x.copy())
    return frames.step(x), frames.best


def closures(x):
    y = x * 2 + 1
    parts = [y[n] for n in range(2)]

    def shift():
        nonlocal y
        y = y - 1

    shift()
    return np.sort(y * 2 + 1), parts


def keeps_an_object_alive(x):
    folder = tempfile.TemporaryDirectory()
    path = folder.name + "/x.npy"
    np.save(path, x * 2 + 1)
    return np.load(path)


def divides_by_zero(x):
    with np.errstate(all="ignore"):
        return np.sort(7 // (x.astype("int32") * 1) + 1)


def carried_round_a_loop(x):
    for n in range(3):
        if n:
            x = last * 2 + 1  # noqa: F821
        last = np.sort(x) - n + 1  # noqa: F841
    return x


def reads_its_variables(x):
    y = x * 2 + 1
    return np.sort(locals()["y"])


CASES = {
    branches: ["pass", "pass", "pass", "pass"],
    breaks: ["pass", "np.log10", "pass"],
    power_in_the_middle: ["pass", "**", "pass"],
    **dict.fromkeys([halves, sized_by_the_data, writes_between, aliases, scalar_alias]),
    **dict.fromkeys([positional_out, handles, with_a_property, closures, carried_round_a_loop]),
    **dict.fromkeys([writes_through_a_lazy_view, keeps_an_object_alive]),
    divides_by_zero: [".astype", "*", "//", "+"],
    reads_its_variables: [],
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_as_without_the_decorator(function, all_large):
    fused = ac.fuse(function)
    for x in (X, np.abs(X) + 1, X[:6]):
        assert_unchanged(function, x, fused=fused)
    found = events(function, X)
    assert "pass" in found if CASES[function] is None else found[:4] == CASES[function]


def test_small_arrays_compile_nothing(compiles):
    assert_unchanged(breaks, X)
    assert_unchanged(lambda given: given["x"] > given["t"], {"x": X, "t": 1.0})
    assert not compiles


def test_each_outcome_keeps_its_kernels(all_large, traces):
    fused = ac.fuse(branches)
    fused(X), fused(X + 2)
    traces.clear()
    assert_unchanged(branches, X * 3, fused=fused)
    assert_unchanged(branches, X[1:] + 5, fused=fused)
    assert not traces


def test_only_what_a_break_takes_is_stored():
    x, fused = np.ones(1 << 20, "float32"), ac.fuse(breaks)
    fused(x)
    tracemalloc.start()
    fused(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The logarithm's operand and its result.
    assert peak < 2.1 * x.nbytes


@pytest.mark.parametrize("least", [4, 100])
def test_effects_happen_once_from_the_users_line(least, monkeypatch, caplog, capsys):
    monkeypatch.setattr(routing, "LEAST_ELEMENTS", least)
    seen, kept = {"calls": 0}, []

    def counts(x):
        seen["calls"] += 1
        kept.append(x.max() * 2)
        return np.sort(x)

    def logs(x):
        y = x * 2 + 1
        LOG.warning("%s", y.max())
        warnings.warn("old", stacklevel=1)
        return y

    fused = [*map(ac.fuse, (counts, logs, lambda x: print((x > 1).sum())))]
    with pytest.warns(UserWarning, match="old") as warned:
        [each(X) for each in fused * 2]
    assert (seen, kept, capsys.readouterr().out) == ({"calls": 2}, [16, 16], "4\n4\n")
    line = logs.__code__.co_firstlineno + 2
    assert [(n.message, n.funcName, n.lineno) for n in caplog.records] == [
        ("17.0", "logs", line)
    ] * 2
    assert {(each.filename, each.lineno) for each in warned} == {(__file__, line + 1)}


def test_an_error_comes_before_a_later_effect(all_large):
    done = []

    @ac.fuse
    def fails(x):
        y = x * 2 + x[:3]
        done.append(1)
        return y

    with pytest.raises(ValueError, match="broadcast"):
        fails(X)
    assert not done


def test_strict_refuses_and_pickles_so():
    for function in (branches, breaks):
        with pytest.raises(ac.TraceError):
            pickle.loads(pickle.dumps(ac.fuse(strict=True)(function)))(X)
    with pytest.raises(ac.TraceError):
        ac.compile(ac.fuse(breaks), X)
    with pytest.raises(ac.OptionError, match="strict is 'yes'"):
        ac.fuse(breaks, strict="yes")


def test_a_source_that_is_missing_or_edited_runs_plainly(tmp_path, all_large):
    text = "def f(x):\n    return np.sort(x * 2 + 1)\n"
    (path := tmp_path / "edited.py").write_text(text.replace("2", "3"))
    for name in (str(path), "<string>"):
        exec(compile(text, name, "exec"), names := {"np": np})
        assert_unchanged(names["f"], X)
        assert "source" in ac.fuse(names["f"])._route([X], {}).reason


def test_lambdas_on_one_line_keep_their_own_code(all_large):
    for function in (lambda x: np.sort(x * 2 + 1), lambda x: np.sort(x * 3 - 1)):
        assert_unchanged(function, X)
        assert events(function, X) == ["pass", "np.sort"]


def test_a_keyword_stays_text(all_large):
    with pytest.raises(TypeError, match="keyword"):
        ac.fuse(lambda x, named: np.sort((x * 2).sum(**named)))(X, {"a=sys.exit(), {}": 1})


def test_views_objects_and_out(all_large):
    @dataclasses.dataclass
    class Limit:
        value: float

        def of(self, x):
            return (x * 2 > self.value) & (x < 8)

    assert np.shares_memory(ac.fuse(lambda x: x[::2])(X), X)
    out = np.empty(X.shape, bool)
    assert ac.fuse(Limit.of)(Limit(1.0), X, out=out) is out
    assert_alike(out, Limit(1.0).of(X))
    assert_unchanged(lambda words: words == "a", np.array(["a", "b"]).tolist())


def test_tensors_keep_their_gradient_and_torchs_rules(all_large):
    import torch

    def soft(x):
        return (torch.exp(x * 2 - 1) / 3).clamp(max=2.0) * x

    x = torch.tensor(X)
    assert torch.equal(ac.fuse(soft)(x), soft(x))
    assert events(soft, x) == ["pass", "torch.exp", "pass"]
    ac.fuse(lambda x: (x * x).sum())(x.requires_grad_()).backward()
    assert torch.equal(x.grad, 2 * x.detach())


def test_columns_that_are_refused_keep_their_library():
    import pandas as pd

    def ranks(s):
        return s.rank() > s.median()

    series = pd.Series([3.0, 1.0, 2.0], index=[*"abc"])
    pd.testing.assert_series_equal(ac.fuse(ranks)(series), ranks(series))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("idiom", corpus.IDIOMS, ids=lambda idiom: idiom.name)
def test_the_corpus_step_by_step(idiom):
    def stepwise(*arguments):
        return recording.run(idiom.function, arguments, {}, Progress(2))

    assert not isinstance(recording.code_of(idiom.function), str)
    arguments = idiom.draw(np.random.default_rng(0), np.asarray)
    assert_unchanged(idiom.function, *arguments, sums=idiom.sums and "float32", fused=stepwise)
