"""Selections, aggregates and lookups together: in random trees, on torch, and under `infer`."""

import pytest

import akg_compare as ac
from tests import expressions
from tests.api.test_exactness import SEEDS
from tests.job_oracle import assert_agrees
from tests.jobs import OPERANDS, jobs


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3 or 1])
def test_random_trees(backend, seed):
    operands, steps = expressions.jobs(seed, 8)
    assert_agrees(backend.run, steps, *operands)


def test_torch_tensors_give_tensors():
    torch = pytest.importorskip("torch")

    def run(function, *operands):
        return [each.numpy() for each in function(*map(torch.from_numpy, operands))]

    assert_agrees(run, jobs, *OPERANDS)
    assert all(isinstance(each, torch.Tensor) for each in ac.nonzero(torch.ones(2, 2)))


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
