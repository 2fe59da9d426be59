"""Random chains of views, joins and in-place steps, on every kind of operand."""

import os

import numpy as np
import pytest
from tvm import te

import akg_compare as ac
from akg_compare.frontend import signatures
from akg_compare.ir.plan import passes
from tests import oracle, te_builds, views
from tests.frontend.unchanged import assert_unchanged, like
from tests.strict import fuse

CHAINS = int(os.environ.get("AKG_COMPARE_TEST_TREES", "1")) * 12
SEED = int(os.environ.get("AKG_COMPARE_TEST_SEED", "0"))


def random_key(rng, rank):
    def item():
        ends = [None, None, 0, 1, 2, -1, -2, 9]
        start, stop = (ends[at] for at in rng.integers(len(ends), size=2))
        step = int(rng.choice([1, 1, 1, 2, -1, -2]))
        return [slice(start, stop, step), slice(None), slice(1, None), 0, -1][rng.integers(5)]

    key = [item() for _ in range(rng.integers(rank + 1))]
    key.insert(rng.integers(len(key) + 1), [..., None][rng.integers(2)])
    return tuple(key)


def patched(x, key):
    x = x.copy()
    x[key] += 100
    x[key[:1]] *= 3
    return x


STEPS = [
    lambda x, key: x[key],
    lambda x, key: x[key] + 1,
    lambda x, key: x.T,
    lambda x, key: x.reshape(-1),
    lambda x, key: x.reshape(-1, x.shape[-1]) if x.ndim else x[None],
    lambda x, key: x + x[(0,) * (x.ndim - 1)],
    lambda x, key: x[::-1] * 2 - x if x.ndim else x,
    lambda x, key: x * x[..., :1] if x.ndim else x,
    lambda x, key: np.stack([x, -x], -1),
    lambda x, key: np.concatenate([x[1:], x * 2, x[:1]]) if x.ndim else x,
    lambda x, key: x.sum(0, dtype="int32") if x.ndim > 1 else x,
    lambda x, key: x[x % 3 > 0],
    patched,
]


def random_chain(seed, shapes):
    """Returns a function that NumPy can run on all these shapes."""
    rng, chosen = np.random.default_rng([SEED, seed]), []
    values = [np.arange(np.prod(shape), dtype="int32").reshape(shape) for shape in shapes]
    while len(chosen) < 4:
        step, key = STEPS[rng.integers(len(STEPS))], random_key(rng, values[0].ndim)
        try:
            found = [step(each, key) for each in values]
        except (IndexError, ValueError, TypeError):
            continue
        if found[0].size and found[0].ndim < 6:
            chosen, values = [*chosen, (step, key)], found

    def function(x):
        x = x + np.arange(x.size, dtype="int32").reshape(x.shape) if seed % 3 == 0 else x
        for step, key in chosen:
            x = step(x, key)
        return x

    return function


def counting(shape):
    return np.arange(np.prod(shape), dtype="int32").reshape(shape)


# The second and third are of one family of calls. The fourth has slices of one element.
SHAPES = [(5, 6, 4), (7, 9, 3), (8, 10, 5), (2, 3, 4)]


@pytest.mark.parametrize("seed", range(CHAINS))
def test_arrays(backend, seed):
    function = random_chain(seed, SHAPES)
    fused, rng = fuse(function), np.random.default_rng(seed)
    arrays = [*map(counting, SHAPES), views.scrambled(rng, counting(SHAPES[0]))]
    for x in arrays if backend.name == "cpu" else arrays[-1:]:
        assert_unchanged(function, x, backend=backend, fused=fused)


@pytest.mark.parametrize("seed", range(CHAINS // 2))
def test_compiled_kernels_and_dask(seed):
    import dask.array as da

    function = random_chain(seed, SHAPES)
    kernel = ac.compile(function, ac.Spec(("a", "b", "c"), "int32"))
    for x in [*map(counting, SHAPES), np.asfortranarray(counting(SHAPES[0]))]:
        oracle.assert_same(kernel(x), function(like(x)))
    lazy = fuse(function)(da.from_array(counting(SHAPES[0]), chunks=(2, 4, 3)))
    oracle.assert_same(lazy.compute(scheduler="synchronous"), function(counting(SHAPES[0])))


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_te_tensors(is_symbolic):
    def function(x):
        out = np.zeros(x.shape, "int32")
        out[1:, ::-2] = np.diff(x, axis=0)[:, ::2] * x.shape[1]
        joined = np.concatenate([x.T.ravel()[2:], x[-1]])
        return out, joined, x[0][x[1] % 3], np.cumsum(x, axis=1), x > np.arange(len(x))[:, None]

    x = counting((4, 6)) ** 2
    given = te.placeholder((te.var("n", "int64"), 6) if is_symbolic else x.shape, "int32")
    module = te_builds.unscheduled(te_builds.prim_func(given, *fuse(function)(given)))
    results = [np.ones_like(each, order="C") for each in function(x)]
    te_builds.call(module, [x], results)
    for actual, expected in zip(results, function(x), strict=True):
        oracle.assert_same(actual, expected)


def passes_of(function, *arrays):
    call = signatures.trace(function, arrays, {})
    seen = [ac.interop.kinds.view_of(each) for each in arrays]
    return len(passes.split(call.program, [each.shape for each in arrays], seen).passes)


IMAGE = np.zeros((200, 300, 3), "uint8")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:] > x[:-1],
        lambda x: np.diff(x * 2, 2, axis=1)[::2].T,
        lambda x: (x.reshape(-1, 3)[:, 0] > 9).any(),
        lambda x: (x + 1).ravel(),
        lambda x: np.stack([x[..., 0] > 1, x[..., 1] > 2]).all(axis=0),
        lambda x: np.where(np.arange(x.shape[0])[:, None, None] > 3, x, np.zeros_like(x)),
        lambda x: x[x[..., 0] > 1, :2].sum(),
    ],
)
def test_views_take_no_pass_of_their_own(function):
    assert passes_of(function, IMAGE) == 1


def test_a_reshape_across_gaps_is_stored_once():
    assert passes_of(lambda x: x.ravel() > 0, IMAGE[:, :100]) == 2
    assert_unchanged(lambda x: x.ravel()[1:] > 7, counting((4, 6))[:, :3])


def test_repeated_stencils_do_not_multiply():
    def function(x):
        for _ in range(12):
            x = x[::2] + x[1::2]
        return x

    assert_unchanged(function, counting((2**13,)))


def test_large_operands_with_rows_that_are_stored_first():
    def function(boxes, x):
        near = np.maximum(boxes[:, None, 0], boxes[None, :, 1]) * (boxes[:, 2] - boxes[:, 0]) > 99
        return near, x > x.mean(axis=1, keepdims=True), np.stack([x, x + 1], -1)

    assert_unchanged(function, counting((400, 4)).astype("float32"), counting((300, 300)) % 7)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda x: x[4], ac.BoundsError, "index 4 is out of bounds"),
        (lambda x: x[0, 0, 0], ac.BoundsError, "too many"),
        (lambda x: x[x > 99][0], ac.BoundsError, "out of bounds"),
        (lambda x: x[0][x], ac.BoundsError, "out of bounds"),
        (lambda x: x[0][-x], ac.BoundsError, "out of bounds"),
        (lambda x: x[0, :0][x], ac.BoundsError, "out of bounds"),
        (lambda x: x[x * 0.5], ac.DTypeError, "astype"),
        (lambda x: x.reshape(5, -1), ac.ShapeError, "cannot reshape"),
        (lambda x: x[x > 0].reshape(2, -1), ac.ShapeError, "reshape"),
        (lambda x: x.squeeze(0), ac.ShapeError, "not 1"),
        (lambda x: np.concatenate([x, x.T]), ac.ShapeError, "cannot join"),
        (lambda x: x[x[0] > 0], ac.ShapeError, "mask"),
        (lambda x: x[1:] > x, ac.ShapeError, "broadcast"),
    ],
)
def test_errors(function, error, text):
    with pytest.raises(error, match=text):
        fuse(function)(counting((4, 6)))


def test_a_compiled_kernel_checks_what_its_views_need():
    kernel = ac.compile(lambda x: x.reshape(-1, 2)[2], ac.Spec(("n",), "int32"))
    oracle.assert_same(kernel(counting((6,))), np.int32([4, 5]))
    with pytest.raises(ac.BoundsError):
        kernel(counting((4,)))
    with pytest.raises(ac.ShapeError):
        kernel(counting((7,)))


def test_an_export_with_slices_is_of_version_2(tmp_path):
    kernel = ac.compile(lambda x: x[1:] > x[:-1], ac.Spec(("n",), "int8"))
    loaded = ac.load(kernel.export(tmp_path / "rises"))
    assert str(loaded.outputs[0].shape) == "(max(n - 1, 0),)"
    assert '"version": 2' in (tmp_path / "rises/manifest.json").read_text()
    for x in (np.int8([]), np.int8([3]), np.int8([1, 2, 0])):
        oracle.assert_same(loaded(x), x[1:] > x[:-1])


def test_infer_follows_only_the_axes_that_a_view_keeps_whole():
    spec = ac.infer(lambda x: x[1:].T, ac.Spec(("n", "m"), "int8"))
    assert spec.input_axes(0) == (1,)
    with pytest.raises(ac.ShapeError, match="does not follow"):
        spec.input_axes(1)
    with pytest.raises(ac.ShapeError, match="does not follow"):
        ac.infer(lambda x: x / x.size, ac.Spec(("n",), "int8")).input_axes(0)
