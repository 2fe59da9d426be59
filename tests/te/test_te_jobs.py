"""Selections, aggregates and lookups on TE tensors."""

import numpy as np
import pytest
import tvm

import akg_compare as ac
from akg_compare.schedules import schedule
from tests import job_oracle, processes, te_builds
from tests.job_oracle import assert_agrees
from tests.jobs import EDGES, OPERANDS, X, jobs
from tests.strict import fuse


def on_te(build, expected):
    def run(function, *operands):
        inputs = [te_builds.placeholder(each, f"x{n}") for n, each in enumerate(operands)]
        outputs = [np.full_like(each, 77) for each in expected]
        te_builds.call(build(te_builds.prim_func(*inputs, *function(*inputs))), operands, outputs)
        return outputs

    return run


def test_te_tensors():
    expected = jobs(job_oracle, *OPERANDS).values()
    assert_agrees(on_te(te_builds.unscheduled, expected), jobs, *OPERANDS)


def test_te_tensors_under_our_schedule():
    code = """
        import sys
        sys.modules["torch"] = None
        from tests.te.test_te_jobs import *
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
        fuse(lambda x: ac.max(ac.flatnonzero(ac.filter(x, x > 0))))(x)


def test_a_lookup_gets_threads_on_both_targets(monkeypatch):
    x, edges = te_builds.placeholder(X, "x"), te_builds.placeholder(EDGES, "edges")
    function = te_builds.prim_func(x, edges, ac.searchsorted(edges, x), ac.isin(x, edges))
    assert schedule(function).script().count("T.parallel(T.int64(301))") == 2
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    built = tvm.tirx.build(schedule(function, "cuda"), {"kind": "cuda", "arch": "sm_90"})
    kernels = built.imports[0].inspect_source("cuda").split('extern "C" __global__')
    assert sum("while" in each and "blockIdx.x" in each for each in kernels) >= 2
