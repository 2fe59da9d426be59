"""Selections, aggregates and lookups work wherever the operators do."""

import json
import pickle
import subprocess

import dask
import dask.array as da
import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare.cli import main
from tests import expressions, job_oracle, te_builds
from tests.api.test_exactness import SEEDS
from tests.api.test_selections import followed, stored_on_the_way
from tests.job_oracle import assert_agrees
from tests.oracle import assert_same

RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (301, 131)).astype("float32")
LABELS, EDGES = RNG.integers(0, 21, (301, 131), dtype="uint8"), np.arange(-30.0, 30) / 4
OPERANDS = X, LABELS, EDGES


def jobs(ops, x, labels, edges):
    mask = ops.greater(x, 6)
    return {
        "filter": ops.filter(x, mask),
        "rows": ops.filter(labels, ops.greater(ops.sum(x, 1), 0)),
        "flatnonzero": ops.flatnonzero(mask),
        "argwhere": ops.argwhere(mask),
        "first": ops.first(mask, 0),
        "sum": ops.sum(ops.filter(x, mask)),
        "mean": ops.mean(labels, 0),
        "max": ops.max(x, 1, where=ops.less(x, 3)),
        "min": ops.min(labels),
        "argmax": ops.argmax(x, 1),
        "argmin": ops.argmin(x),
        "isin": ops.isin(x, edges),
        "searchsorted": ops.searchsorted(edges, x, "right"),
        "bincount": ops.bincount(labels, where=mask),
    }


def on_dask(function, *operands):
    chunks = ([max(1, size // 3) for size in each.shape] for each in operands)
    return dask.compute(*function(*map(da.from_array, operands, chunks)))


def named_sizes(operands):
    return [ac.Spec([f"n{size}" for size in each.shape], each.dtype) for each in operands]


def on_te(build, expected):
    def run(function, *operands):
        inputs = [te_builds.placeholder(each, f"x{n}") for n, each in enumerate(operands)]
        outputs = [np.full_like(each, 77) for each in expected]
        te_builds.call(build(te_builds.prim_func(*inputs, *function(*inputs))), operands, outputs)
        return outputs

    return run


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2 or 1])
def test_random_trees(backend, seed):
    operands, steps = expressions.jobs(seed, 8)
    assert_agrees(backend.run, steps, *operands)


def test_torch_tensors_give_tensors():
    def run(function, *operands):
        return [each.numpy() for each in function(*map(torch.from_numpy, operands))]

    assert_agrees(run, jobs, *OPERANDS)
    assert all(isinstance(each, torch.Tensor) for each in ac.nonzero(torch.ones(2, 2)))


def test_dask():
    assert_agrees(on_dask, jobs, *OPERANDS)
    whole = X.astype("int64")
    for steps in (followed, stored_on_the_way):
        assert_agrees(on_dask, steps, whole, whole[::-1], np.stack([whole, -whole], -1))


def test_dask_raises_the_same_errors_and_takes_empty_blocks():
    x = da.from_array(np.arange(-1, 9), ((4, 0, 6),))
    assert dask.compute(ac.max(x), ac.argmin(x), ac.first(x > 3), ac.mean(x)) == (8, 0, 5, 3.5)
    assert ac.fuse(lambda x: ac.filter(8 // x, x > 4))(x).compute().tolist() == [1] * 4
    with pytest.raises(ac.BinError):
        ac.bincount(x).compute()
    with pytest.raises(ac.ShapeError, match="no element"):
        ac.max(x, where=x > 9).compute()


def test_te_tensors():
    expected = jobs(job_oracle, *OPERANDS).values()
    assert_agrees(on_te(te_builds.unscheduled, expected), jobs, *OPERANDS)


def test_te_tensors_under_our_schedule():
    from tests import processes

    code = """
        import tvm
        from akg_compare.schedules import schedule
        from tests.api.test_jobs_everywhere import *
        build = lambda function: tvm.tirx.build(schedule(function), te_builds.HOST)
        assert_agrees(on_te(build, jobs(job_oracle, *OPERANDS).values()), jobs, *OPERANDS)
    """
    processes.run_python(code, TVM_NUM_THREADS=2)


def test_a_te_selection_takes_its_length_from_the_output():
    x = te_builds.placeholder(X, "x")
    kept = ac.filter(x, ac.greater(x, 6))
    module = te_builds.unscheduled(te_builds.prim_func(x, kept, ac.max(kept)))
    for length in (0, (X > 6).sum() + 1):
        with pytest.raises(ac.ShapeError, match=r"ac.count\(mask\) rows"):
            te_builds.call(module, [X], [np.zeros(length, "float32"), np.zeros((), "float32")])
    with pytest.raises(ac.ShapeError, match="no output gives the length"):
        ac.fuse(lambda x: ac.max(ac.flatnonzero(ac.filter(x, x > 0))))(x)


def test_infer_gives_a_new_size_for_each_mask():
    def function(points, labels):
        mask = labels > 0
        kept = ac.filter(points, mask), ac.filter(labels, mask), ac.flatnonzero(labels)
        return *kept, ac.bincount(labels), ac.argmax(points, 1)

    specs = ac.infer(function, ac.Spec(("n", 3), "float32"), ac.Spec(("n",), "uint8"))
    shapes = [("selected", 3), ("selected",), ("selected2",), ("bins",), ("n",)]
    assert specs == tuple(map(ac.Spec, shapes, ["float32", "uint8", *["int64"] * 3]))
    assert specs[-1].input_axes(0) == (0, None)
    assert ac.infer(ac.flatnonzero, ac.Spec(("selected",), "bool")).shape[0].name == "selected2"


def test_compiled_exported_and_pickled(backend, tmp_path):
    def run(function, *operands):
        kernel = ac.compile(function, *named_sizes(operands), target=backend.name)
        manifest = json.loads((kernel.export(tmp_path / "jobs") / "manifest.json").read_text())
        assert manifest["version"] == 2
        assert "T.Select" in kernel.source("te")
        return backend.run(pickle.loads(pickle.dumps(ac.load(tmp_path / "jobs"))), *operands)

    steps = jobs if backend.name == "cpu" else few_jobs
    assert_agrees(run, steps, np.asfortranarray(X), LABELS, EDGES)


def few_jobs(ops, *operands):
    return {name: v for name, v in jobs(ops, *operands).items() if name in ("filter", "sum")}


def test_a_compiled_kernel_checks_its_sizes_at_the_call():
    n, m = (ac.Spec((name,), "bool") for name in "nm")
    with pytest.raises(ac.ShapeError, match="must be 1 or"):
        ac.compile(ac.filter, n, m)(np.ones(3, bool), np.ones(1, bool))
    with pytest.raises(ac.ShapeError, match="no element"):
        ac.compile(ac.argmax, n)(np.ones(0, bool))


PROGRAM = """
#include <stdio.h>
#include "kept.h"
int main(void) {
  int32_t x[] = {3, -1, 4, -1, 5}, out[4] = {7, 7, 7, 7}, highest = 7;
  int64_t size = 2;
  int status = kept(x, 0, out, &size, &highest, 5);
  printf("%d %ld %d, ", status == AKG_NO_ROOM, size, out[0]);
  status = kept(x, 0, out, &size, &highest, 5);
  printf("%d %ld %d %d %d %d %d, ", status, size, out[0], out[1], out[2], out[3], highest);
  printf("%d ", kept(x, 9, out, &size, &highest, 5) == AKG_EMPTY);
  printf("%d", kept(x, 0, out, 0, &highest, 5) == AKG_BAD_POINTER);
}
"""


def test_a_c_caller_allocates_and_is_told_the_length(tmp_path):
    def function(x, bound):
        kept = ac.filter(x, x > bound)
        return kept, ac.max(kept)

    ac.compile(function, ac.Spec(("n",), "int32"), 0).export(tmp_path / "kept", "kept")
    (tmp_path / "main.c").write_text(PROGRAM)
    command = "gcc -Wall -Werror main.c -Ikept -Lkept -lkept -Wl,-rpath,kept && ./a.out"
    output = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
    assert output == "1 3 7, 0 3 3 4 5 7 5, 1 1"


@pytest.mark.parametrize("seed", range(2))
def test_no_choice_changes_an_answer(backend, seed):
    rng = np.random.default_rng(seed)

    def steps(ops, *operands):
        names = [("filter", "first", "argmax"), ("isin", "bincount", "argmin")][seed]
        return {name: value for name, value in jobs(ops, *operands).items() if name in names}

    def run(function, *operands):
        valid = ac.compile(function, *operands, target=backend.name).valid_choices
        schedule = {name: int(rng.choice(values)) for name, values in valid.items()}
        kernel = ac.compile(function, *operands, target=backend.name, schedule=schedule)
        return backend.run(kernel, *operands)

    assert_agrees(run, steps, *OPERANDS)


def test_the_tuner_tries_every_kind_of_pass(own_home):
    def function(x, labels, edges):
        found = ac.searchsorted(edges, x), ac.isin(labels, edges), ac.bincount(labels)
        return *found, ac.filter(x, x > 6), ac.sum(x, 0), ac.argmax(x, 1)

    result = ac.tune(function, *OPERANDS, trials=14)
    assert (result.trials, result.failures) == (14, 0)
    assert any(name.startswith("dense_from") for name in result.default_choices)


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("sum x.npy --axis 1 --where mask.npy", "[ 2 12]"),
        ("max x.npy --axis 0 --where mask.npy --initial -1", "[3 4 5]"),
        ("argmin x.npy --axis 1 --keepdims", "[[0]\n [0]]"),
        ("first mask.npy", "2"),
        ("filter x.npy mask.npy", "[2 3 4 5]"),
        ("isin x.npy 1,5,9 --invert --count", "4"),
        ("searchsorted 1,4 x.npy --side right", "[[0 1 1]\n [1 2 2]]"),
        ("bincount x.npy --minlength 7 --where mask.npy", "[0 0 1 1 1 1 0]"),
        ("count mask.npy", "4"),
    ],
)
def test_the_command_line(tmp_path, monkeypatch, capsys, words, printed):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := np.arange(6).reshape(2, 3))
    np.save("mask.npy", x > 1)
    assert main(["run", *words.split()]) == 0
    assert capsys.readouterr().out.strip() == printed


def test_the_command_line_saves_a_selection_or_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    assert main(["run", "argwhere", "x.npy", "-o", "at.npy"]) == 0
    assert main(["run", "filter", "x.npy", "x.npy", "-o", "at.npy"]) == 2
    assert_same(np.load("at.npy"), np.argwhere(X))
