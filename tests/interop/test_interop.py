"""Lists, scalars, torch and other DLPack producers as operands."""

import array
import enum

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.oracle import assert_same
from tests.strict import fuse

X = np.float32([1, 5, 3, 7])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Producer:
    """Offers an array through DLPack alone."""

    def __init__(self, values):
        self._values = values

    def __dlpack__(self, **request):
        return self._values.__dlpack__(**request)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()


class Convertible:
    """A kind that has no adapter."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self._values.__dlpack__()


@pytest.mark.parametrize(
    "operand",
    [
        [4.0, 4.0, 3.0, 9.0],
        (4, 4, 3, 9),
        [[2.0], [6.0]],
        [X, X + 1],
        range(4),
        array.array("f", [4, 4, 3, 9]),
        memoryview(np.float32([4, 4, 3, 9])),
        np.float32(4),
        np.int8(4),
        np.True_,
        np.array(4.0),
        Convertible(np.float32([4, 4, 3, 9])),
        enum.IntEnum("Level", {"high": 4}).high,
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_numpy_takes(operand):
    assert_same(ac.less(X, operand), np.less(X, operand))
    assert_same(fuse(lambda a, b: a < b)(X, operand), np.less(X, operand))


def test_a_list_has_a_dtype_and_a_python_scalar_has_none():
    assert_same(ac.add(X, [0.1]), X + np.float64([0.1]))
    assert_same(ac.add(X, 0.1), X + np.float32(0.1))


def test_scalars_give_a_numpy_scalar():
    assert type(ac.less(1, 2)) is np.bool_
    assert type(ac.add(np.float32(1), 2)) is np.float32
    assert type(ac.count([1, 0])) is np.int64
    assert type(ac.allclose(X, X)) is bool


def test_each_call_has_its_own_writable_result():
    first, second = ac.less(X, 4.0), ac.less(X, 6.0)
    first[0] = False
    assert (first.tolist(), second.tolist()) == ([0, 0, 1, 0], [1, 1, 1, 0])


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_a_plain_dlpack_producer(kind):
    x = np.arange(24, dtype="float32").reshape(4, 6)
    for view in (x, x.T, x[1:, ::2], x[:0], x[2, 3, ...]):
        assert_same(ac.less(kind(view), 9.0), view < 9)
    out = np.zeros(4, bool)
    ac.less(X, 4.0, out=kind(out))
    assert_same(out, X < 4)


def test_a_read_only_dlpack_producer_is_read_but_not_written():
    frozen = np.broadcast_to(X, 4)
    assert_same(ac.less(Producer(frozen), 4.0), X < 4)
    with pytest.raises(ac.Error, match="read-only"):
        ac.add(X, 1.0, out=Producer(frozen))


def test_a_producer_on_an_unknown_device_is_refused():
    class Elsewhere(Producer):
        def __dlpack_device__(self):
            return (8, 0)

    with pytest.raises(ac.TargetError, match="input2"):
        ac.less(X, Elsewhere(X))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float32", "bfloat16", *oracle.FLOAT8])
def test_torch_in_gives_torch_out(torch, dtype):
    a, b = oracle.lefts(dtype), oracle.rights(dtype)
    x, y = (torch.from_numpy(e.view("uint8")).view(getattr(torch, dtype)) for e in (a, b))
    for operands in ((x, y), (a, y), (x, b)):
        result = ac.less(*operands)
        assert isinstance(result, torch.Tensor)
        assert_same(result.numpy(), oracle.less(a, b))


def test_torch_results_of_every_kind(torch):
    x = torch.tensor([0.1, 5, 3], dtype=torch.bfloat16)
    total, count = fuse(lambda x: (x + x, ac.count(x > 1)))(x)
    torch.testing.assert_close((total, count), (x + x, torch.tensor(2)), rtol=0, atol=0)
    assert ac.less(x, 1, dtype=torch.float16).dtype == torch.float16
    assert ac.array_equal(x, x) is True
    assert ac.diff(x, x.float() + 1).max_abs_index == (0,)


def test_torch_views(torch):
    x = torch.arange(24.0).reshape(4, 6)
    for view in (x.T, x[1:, ::2], x[0].expand(3, 6), x[2, 3], x[:0]):
        torch.testing.assert_close(ac.less(view, 9.0), view < 9)


def test_torch_conjugate_and_negative_views(torch):
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert ac.equal(z.conj(), 1 - 2j).tolist() == [True, False]
    assert ac.equal(z.conj().imag, 4.0).tolist() == [False, True]


def test_a_torch_tensor_that_needs_gradients(torch):
    weight = torch.nn.Parameter(torch.tensor([1.0, 5.0]))
    assert ac.less(weight, 3.0).tolist() == [True, False]
    assert ac.less(weight * 2, weight).tolist() == [False, False]
    assert weight.requires_grad


def test_torch_out(torch):
    x, whole = torch.tensor([1.0, 5.0], dtype=torch.bfloat16), torch.zeros(4, dtype=torch.bfloat16)
    out = whole[::2]
    assert ac.add(x, x, out=out) is out
    assert whole.tolist() == [2, 0, 10, 0]
    with pytest.raises(ac.DTypeError, match="out"):
        ac.add(x, x, out=x.clone().requires_grad_())


def test_autograd_notices_that_out_overwrote_a_saved_tensor(torch):
    weight, x = torch.ones(2, requires_grad=True), torch.tensor([1.0, 5.0])
    loss = (weight * x).sum()
    ac.add(x, x, out=x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_captured_torch_tensor(torch):
    limit = torch.tensor([4.0])
    function = fuse(lambda x: ac.count(limit > x))
    assert function(torch.from_numpy(X)) == 2
    limit += 2
    assert function(torch.from_numpy(X)) == 3


def test_torch_tensors_that_are_not_dense_are_refused(torch):
    with pytest.raises(ac.DTypeError, match=r"input1.*sparse"):
        ac.less(torch.eye(3).to_sparse(), 0)
    with pytest.raises(ac.TargetError, match=r"input2.*meta"):
        ac.less(X, torch.empty(4, device="meta"))


def test_jax_in_gives_jax_out():
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X, "bfloat16")
    result = ac.add(x, x)
    assert isinstance(result, jax.Array)
    assert_same(result, oracle.astype(X + X, "bfloat16"))
    with pytest.raises(ac.Error, match="read-only"):
        ac.add(x, x, out=x)


def test_arrow_arrays_and_bitmaps():
    arrow = pytest.importorskip("pyarrow")
    column = arrow.array(np.arange(11, dtype="float32"))
    assert np.asarray(ac.less(column[2:], 4.0)).tolist() == [True] * 2 + [False] * 7
    bits = ac.packbits(np.arange(11) % 3 == 0)
    mask = arrow.Array.from_buffers(arrow.bool_(), 11, [None, arrow.py_buffer(bits)])
    assert column.filter(mask).to_pylist() == [0, 3, 6, 9]


def test_a_tvm_tensor():
    tvm = pytest.importorskip("tvm")
    # TVM wants aligned memory, which one result might have by luck.
    results = [ac.less(tvm.runtime.tensor(X), 4.0) for _ in range(20)]
    for result in results:
        assert_same(result.numpy(), X < 4)
