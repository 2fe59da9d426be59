"""Tuning a user's own TE."""

import numpy as np
import pytest
from tvm import te, topi

import akg_compare as ac
from akg_compare.compiler.tuning import bench, trials
from akg_compare.runtime import worker
from tests.compiler.tuning.test_tune import own_records, slow_default  # noqa: F401
from tests.processes import run_python

long = pytest.mark.exhaustive


@pytest.fixture
def target(request, monkeypatch):
    """The emulator is in this process, and knows only the images that the shared worker made."""

    def here(_, library, seconds, function, *request):
        return trials.solve(*request) if library == "numpy" else worker.call(function, *request)

    if request.param == "cuda":
        request.getfixturevalue("cuda")
    monkeypatch.setattr(bench.Bench, "_call", here)
    return request.param


def above(rows="n", name="x"):
    """Our stages between the user's and TOPI's."""
    x = te.placeholder((te.var(rows, "int64") if rows == "n" else rows, 300), "float32", name=name)
    row = te.placeholder((300,), "float32", name="row")
    twice = te.compute(x.shape, lambda i, j: x[i, j] * 2)
    return te.create_prim_func([x, row, ac.count(ac.greater(topi.abs(twice), row), axis=1)])


X, ROW = np.random.default_rng(0).normal(size=(500, 300)).astype("f4"), np.ones(300, "f4")


@pytest.mark.usefixtures("slow_default")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=long)], indirect=True)
def test_compile_reuses_the_record(target):
    result = ac.tune(above(), X, ROW, target=target, trials=2)
    assert (result.speedup, result.failures, len(result.records)) == (2, 0, 1)
    kernel = ac.compile(above(), target=target)
    assert (kernel.is_tuned, kernel.choices) == (True, result.best_choices)
    if target == "cpu":
        assert np.array_equal(kernel(X, ROW), (abs(X * 2) > ROW).sum(1))


@long
@pytest.mark.usefixtures("slow_default")
def test_another_process_reuses_the_record(tmp_path, monkeypatch):
    result = ac.tune(above(500), trials=2)
    monkeypatch.setenv("AKG_COMPARE_HOME", str(tmp_path))
    code = """
        import akg_compare as ac
        from tests.compiler.tuning.test_tune_te import above
        for function in above(500), above(600, "renamed"), above(), above(9):
            print(ac.compile(function).choices)
    """
    assert not result.default_stands
    expected = [*[result.best_choices] * 3, result.default_choices]
    assert run_python(code).splitlines() == [*map(str, expected)]


@long
@pytest.mark.usefixtures("slow_default")
@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_each_of_our_parts_is_tuned_beside_loops_of_tvms(target):
    n, k = te.var("n", "int64"), te.var("k", "int32")
    x, y = te.placeholder((n, 64), "float32", name="x"), te.placeholder((n, 64), "int32", name="y")
    shifted = te.compute(y.shape, lambda i, j: y[i, j] + k)
    outputs = ac.less(topi.nn.softmax(x), 0.1), ac.count(ac.greater(shifted, 3)), ac.isnan(x)
    function = te.create_prim_func([x, y, k, *outputs])
    specs = ac.Spec((999, 64), "float32"), ac.Spec((999, 64), "int32"), 2
    result = ac.tune(function, *specs, target=target, trials=6)
    assert len(result.records) >= 2
    assert result.failures == 0
    assert ac.compile(function, target=target).choices == result.best_choices


def test_symbolic_sizes_need_examples():
    with pytest.raises(ac.ShapeError, match=r"x is .*named size.*typical size"):
        ac.tune(above())
    with pytest.raises(ac.ShapeError, match="no elements"):
        ac.tune(above(), X[:0], ROW)


def test_loops_that_are_all_tvms_keep_their_schedule():
    x, k = te.placeholder((9, 9), "float32"), te.reduce_axis((0, 9))
    product = te.compute(x.shape, lambda i, j: te.sum(x[i, k] * x[k, j], k))
    result = ac.tune(te.create_prim_func([x, product]))
    assert (result.default_stands, result.trials) == (True, 0)
    assert "left to TVM's rules" in result.reason
