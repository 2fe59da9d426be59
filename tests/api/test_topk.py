"""`topk`, against NumPy's stable sort."""

import pickle
import tracemalloc

import numpy as np
import pytest

import akg_compare as ac
from akg_compare import dtypes
from tests import oracle, plans, te_builds, views
from tests.strict import fuse

RNG = np.random.default_rng(0)
more = pytest.mark.exhaustive
REALS = [each for each in dtypes.DTYPES if each not in dtypes.COMPLEX]


def expected(x, k, axis=-1, largest=True):
    wide = x.astype("float64") if dtypes.is_inexact(dtypes.name_of(x.dtype)) else x
    # NaN is last among the unique values, and 0.0 and -0.0 are one of them.
    ranks = np.unique(wide, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable")
    indices = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def check(found, *arguments, **options):
    values, indices = expected(*arguments, **options)
    np.testing.assert_array_equal(np.asarray(found[1]), indices, strict=True)
    own = np.asarray(found[0])
    assert (own.dtype, own.shape, own.tobytes()) == (values.dtype, values.shape, values.tobytes())


def awkward(shape):
    """Many ties, zeros of both signs, and NaNs with bits of their own."""
    x = RNG.integers(-9, 3, shape).astype("float32") * RNG.choice(np.float32([1, -1]), shape)
    is_nan = RNG.random(shape) < 0.004
    x.view("uint32")[is_nan] = RNG.integers(0, 2**32, is_nan.sum(), "uint32") | 0x7FC00000
    return x


@pytest.mark.parametrize("largest", [True, pytest.param(False, marks=more)])
def test_short_lines(backend, largest):
    for size, k in [(40, 3), (40, 32), (1000, 20), (7, 7)]:
        x = awkward((9, size))
        check(backend.run(ac.topk, x, k, largest=largest), x, k, largest=largest)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=more)], indirect=True)
@pytest.mark.parametrize("largest", [True, pytest.param(False, marks=more)])
def test_long_lines(backend, largest):
    for size, k in [(3001, 50), (3001, 1500), (3001, 3001), (20_011, 50), (4096, 333)]:
        x = awkward((3, size))
        check(backend.run(ac.topk, x, k, largest=largest), x, k, largest=largest)


@more
@pytest.mark.parametrize("dtype", REALS)
def test_every_dtype(backend, dtype):
    x = oracle.sample(RNG, dtype, (3, 1500))
    for part, k, largest in [(x[:, :50], 9, True), (x, 700, False), (x, 40, True)]:
        with np.errstate(invalid="ignore"):
            check(backend.run(ac.topk, part, k, largest=largest), part, k, largest=largest)


@more
@pytest.mark.parametrize("seed", range(12))
def test_any_axis_and_strides(backend, seed):
    rng = np.random.default_rng(seed)
    shape = [*rng.integers(1, 5, rng.integers(0, 3))]
    shape.insert(axis := int(rng.integers(len(shape) + 1)), rng.choice([1, 33, 200, 4500]))
    x = views.scrambled(rng, awkward(shape).astype(["float32", "float64"][seed % 2]))
    for k in (1, int(rng.integers(shape[axis] + 1)), shape[axis]):
        check(backend.run(ac.topk, x, k, axis), x, k, axis)


@more
@pytest.mark.parametrize("k", [1, 100, 70_001])
def test_one_long_line_in_any_order(backend, k):
    rising = np.arange(300_007, dtype="float32")
    for x in (rising, -rising, rising * 0, rising % 256, RNG.permutation(rising)):
        check(backend.run(ac.topk, x, k), x, k)


def test_no_elements():
    for shape, k in [((3, 5), 0), ((3, 0), 0), ((0, 5), 2)]:
        check(ac.topk(x := np.ones(shape, "float32"), k), x, k)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([1, 2], 3), ac.BoundsError, "k is 3, and the axis has 2 elements"),
        (([1, 2], -1), ac.BoundsError, "from 0 to"),
        (([1, 2], 10**30), ac.BoundsError, "the axis has 2 elements"),
        (([1, 2], 1.0), ac.DTypeError, "k must be an integer"),
        (([1, 2], True), ac.DTypeError, "k must be an integer"),
        (([1, 2], 1, 1), np.exceptions.AxisError, "axis"),
        (([1, 2], 1, None), ac.DTypeError, "axis must be an integer"),
        (([1j, 2], 1), ac.DTypeError, "complex"),
        ((3.0, 1), ac.ShapeError, "scalar"),
        ((np.ma.array([1, 2], mask=[1, 0]), 1), ac.DTypeError, "nulls"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        ac.topk(*arguments)


def test_a_new_k_seldom_takes_a_kernel():
    def kernels(k):
        steps = plans.steps_of(lambda x: ac.topk(x, k), np.zeros((64, 5000), "float32"))
        return {step.signature for step in steps}

    known = kernels(50) | kernels(1000)
    assert all(kernels(k) <= known for k in (41, 63, 999, 4999))


@more
@pytest.mark.parametrize(("k", "results"), [(50, 0), (1 << 19, 3)])
def test_a_computed_input_is_not_stored(k, results):
    x, fused = RNG.random(1 << 21, "float32"), fuse(lambda x: ac.topk(abs(x - 0.5), k))
    check(fused(x), abs(x - 0.5), k)
    tracemalloc.start()
    found = fused(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10 + (1 + results) * sum(each.nbytes for each in found)


@more
def test_a_fault_of_the_input_is_raised():
    x, fused = np.arange(3000), fuse(lambda x, by: ac.topk(x // by, 40))
    check(fused(x, x % 7 + 1), x // (x % 7 + 1), 40)
    with pytest.raises(ac.DivisionByZeroError):
        fused(x, x)


@more
def test_a_selection_is_taken_step_by_step():
    def function(x):
        return ac.topk(x[x < 0], 3)

    x = awkward(100)
    check(ac.fuse(function)(x), x[x < 0], 3)
    with pytest.raises(ac.TraceError, match="a length that the data decides"):
        fuse(function)(x)


def test_infer():
    values, indices = ac.infer(ac.topk, ac.Spec(("rows", "words"), "float16"), k=5)
    assert (values, indices) == (ac.Spec(("rows", 5), "float16"), ac.Spec(("rows", 5), "int64"))


@more
def test_compiled_and_exported_for_any_shape(tmp_path):
    kernel = ac.compile(ac.topk, ac.Spec(("rows", "words"), "float32"), k=20)
    kernel.export(tmp_path / "best")
    for each in (kernel, pickle.loads(pickle.dumps(kernel)), ac.load(tmp_path / "best")):
        for shape in [(3, 20), (1, 5000), (40, 256), (0, 30)]:
            check(each(x := awkward(shape)), x, 20)
            check(each(x[:, ::-1]), x[:, ::-1], 20)
        with pytest.raises(ac.ShapeError, match="the k of topk"):
            each(awkward((3, 19)))


@more
@pytest.mark.parametrize("build", [te_builds.unscheduled, te_builds.inlined])
@pytest.mark.parametrize(("shape", "k"), [((4, 50), 3), ((2, 1500), 40)])
def test_on_te_tensors(build, shape, k):
    x = awkward(shape)
    check(te_builds.runner(build)(lambda x: ac.topk(x, k), x), x, k)


@more
def test_dask_is_refused():
    lazy = pytest.importorskip("dask.array").ones((8, 2000), chunks=4)
    with pytest.raises(ac.DTypeError, match=r"Dask.*argtopk"):
        ac.topk(lazy, 2)


@more
@pytest.mark.parametrize(("size", "k"), [(50, 3), (1500, 40)])
def test_in_the_tracers(size, k):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    class Best(torch.nn.Module):
        def forward(self, x):
            return ac.topk(x, k)

    x = RNG.integers(-99, 99, (4, size)).astype("float32")
    torch.compiler.reset()
    tensor, best = torch.from_numpy(x), Best()
    check(best(tensor), x, k)
    check(torch.compile(best, backend="aot_eager", fullgraph=True)(tensor), x, k)
    check(torch.export.export(best, (tensor,)).module()(tensor), x, k)
    check(torch.vmap(best)(tensor), x, k)
    for traced in (jax.jit(best.forward), jax.vmap(best.forward)):
        values, indices = traced(x)
        check((values, np.asarray(indices, "int64")), x, k)


@more
@pytest.mark.parametrize(("size", "k"), [(50, 3), (50, 40), (9000, 3)])
def test_one_torch_export_serves_every_length(size, k):
    torch = pytest.importorskip("torch")
    values = fuse(lambda x: x.topk(k).values.maximum(x.topk(k).values))

    class Best(torch.nn.Module):
        def forward(self, x):
            return ac.topk(x, k), values(x)

    lengths = ({1: torch.export.Dim("words", min=k, max=2**32)},)
    best = torch.export.export(Best(), (torch.ones(4, size),), dynamic_shapes=lengths).module()
    for length in (k, 700, 20_011):
        x = RNG.integers(-999, 999, (4, length)).astype("float32")
        found, own = best(torch.from_numpy(x))
        check(found, x, k)
        check((own, found[1]), x, k)
