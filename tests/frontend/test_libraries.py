"""Code on torch's and JAX's arrays gives what it gives without `ac.fuse`, or is refused."""

import itertools
import operator
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare.frontend.libraries import like_jax
from akg_compare.ir.ops import Op
from tests.backends import RUNS_ALL, jax_x64
from tests.frontend import sweeps
from tests.strict import fuse

T = torch.tensor
DTYPES = ["uint8", "float32", "bfloat16", "int64", "float16", "bool", "int8", "int32", "float64"]
PAIRS = [*zip(DTYPES, DTYPES, strict=True), *itertools.pairwise(DTYPES)]
PAIRS += [("int8", "uint8"), ("int32", "float16"), ("float64", "int64")]
CASES = PAIRS if RUNS_ALL else [("uint8", "float32"), ("bfloat16", "bfloat16")]


def steps(text):
    return [each.strip() for each in text.split(";")]


# x and y are matrices, r is a row and z has no axes. a and b have no extremes, and k is an int.
OPERANDS = "x,y x,r x,z z,x x,3 x,0.1 x,300 0.1,x 3,x x,k x,f n,x"
SIGNS = ("+", "-", "*", "/", "//", "%", "<", "==", "&", ">>")
OPERATORS = [pair.replace(",", f" {sign} ") for sign in SIGNS for pair in OPERANDS.split()]
OPERATORS += steps("""
    -x; abs(x); ~x; x**2; x**0; x**-1; x**0.5; x**2.0; 2**abs(a); x*0.1 > 0.3; x/255; (x * 2.5) * y;
    x * True; y * (x > 0); (x > 0) / z; (r > 0) * y;
    x + -1; x / x.shape[0]; x[0, 0] / z; x[x > 0] / 3;
    np.float64(0.1) < x; np.float64(0.1) * x
""")
METHODS = steps("""
    a.sum(); a.sum(0); a.sum(axis=1, keepdims=True); a.mean(); a.mean(1); a.std(); a.var(0);
    x.max(); x.min(); x.argmax(); x.argmin(1); x.any(); x.all(0); a.cumsum(1); a.cumprod(0);
    a[:, :2].prod(1); a.prod(0); x.clip(0, 100); x.clip(0.5, 3); x.clip(5, 1); x.clip(y, None);
    x.round(); x.T; x.reshape(-1); x[1:, None]; x[x > 0]; x[0, i]; x[None][0, :, i]; x.nonzero();
    (x > 0).sum() - (y > 0).sum(); a.sum() - b.sum(); x.max().item(); np.abs(a) / 3;
    np.round(a) / 3; np.where(a > 0, a, 1) / 3; np.cumsum(a, 0) / 3; np.transpose(a * 1, (1, 0));
    ac.abs(a) / 3
""")
SHARED = steps("""
    where(x > 0, x, y); where(x > 0, 1.0, 0.0); where(x > 0, x, 0.1); where(x > 0, 1, 0);
    where(x > 0, z, x); maximum(x, y); minimum(x, z); sqrt(x); square(x); sign(x); floor(x);
    trunc(x); ceil(x); isnan(x); isfinite(x); logical_and(x, y); logical_not(x); isin(x, r);
    isin(x, 0.1); stack([x, y]); vstack([x, r]); count_nonzero(x); nansum(a); nanmean(a);
    zeros_like(x) + 0.1; full((2,), 0.1); full((2,), 7); zeros(x.shape) + x;
    arange(x.shape[1]) * 0.1; arange(0, 1, 0.3); full_like(x, 3); tril(x); roll(x, 1, 0);
    subtract(x, y); divide(x, 3); multiply(x, f)
""")
TORCH = [f"torch.{step}" for step in SHARED]
TORCH += steps("""
    x.float(); x.half(); x.bfloat16(); a.long(); x.bool(); x.to(y.dtype).dtype == y.dtype;
    x.div(3, rounding_mode='trunc'); x.div(y, rounding_mode='trunc');
    x.div(y, rounding_mode='floor'); x.fmod(y); x.fmod(0.3); x.fmax(y); x.copysign(-1);
    x.reciprocal(); x.heaviside(x); x.relu(); a.round(decimals=1); x.deg2rad(); x.rad2deg();
    x.signbit(); x.nan_to_num(); x.clamp(min=k); x.clamp(-1, 3); x.clamp(0, 300); x.clamp_max(0.1);
    x.masked_fill(y > 0, 2.7); x.where(y > 0, y); x.masked_fill(y > 0, -1); x.add(y, alpha=2);
    x.isclose(x + 1, 0.1); x.isclose(y); a.allclose(a); a.isclose(a * 1.01, 0.01, 0);
    torch.equal(x, y); torch.cat([x, y], 1); torch.outer(r, r);
    torch.bucketize(x, T([0.1, 2.5, 30.0]), right=True);
    torch.bucketize(0.1, T([0.1, 0.7]), right=True); torch.searchsorted(T([0, 3, 44]), x); x.max(1);
    x.min(axis=0); x.max(y); x.amax((0, 1)); a.sum(()); z.sum(0); z.cumsum(0);
    a.sum(dtype=torch.float64); a.norm(dim=1); a.std(axis=0); x.diff(); torch.linalg.norm(a, 1);
    torch.bincount(i, a[0, :3]); x.gather(1, i[None]); x.index_select(1, i[0]);
    x.gather(1, -i[None]); a.scatter_add(1, i[None], a); x.scatter(1, i[None], 3); x.chunk(2);
    x.split([1, 2]); torch.as_tensor([0.1, 2]); x[i[0], i]; x[i[0], i[1]]; x + np.ones(16);
    x * np.float64(0.1); x.clone().mul_(0.1); x.clone().add_(y); x.clone().clamp_(0, 2.5);
    x.clone().div_(2); iadd(x.clone(), y); itruediv(x.clone(), 2); iadd(r.clone(), x);
    imul(x.clone(), 0.1); put(x.clone(), y > 0, 2.7); put(x.clone(), 0, r); put(x.clone(), 0, 300);
    x.dtype in {torch.uint8};
    torch.ones(x.size(0), x.size(1)) * x; torch.tensor(2, dtype=x.dtype) * x
""")
JAX = [f"jnp.{step}" for step in SHARED]
JAX += steps("""
    x.astype('int32'); x.astype('uint8'); x.astype(float); x.astype(bool); x.astype('float16');
    x.astype(jnp.bfloat16); x + np.ones(16); np.full(16, 3.0) * x > 0.3;
    x * np.float64(0.1); np.sum(a); np.mean(a); x.round(1);
    jnp.concatenate([x, y], 1); jnp.abs(x); jnp.clip(x, 0, 300); iadd(x, y); itruediv(x, 2);
    (a * 2.5)[0] * y; (a * 2.5).max() * y; a[:1].var(ddof=20); put(x, 0, 1);
    jnp.searchsorted(jnp.arange(9), x)
""")
# No kernel has the library's bits for these in some dtype. All the others must run.
TORCH_MAY_REFUSE = r"//|floor'|\*\*|prod|alpha|clamp\((-1|0, 300)|arange\(0|linalg"
JAX_MAY_REFUSE = r"//|\*\*|prod|arange\(0|round\(1|^np\."


def put(x, key, value):
    x[key] = value
    return x


def to_torch(array):
    if array.dtype.name == "bfloat16":
        return torch.as_tensor(array.view("int16")).view(torch.bfloat16)
    return torch.as_tensor(array)


def to_numpy(value):
    if isinstance(value, tuple | list):
        return [*map(to_numpy, value)]
    if isinstance(value, torch.Tensor) and value.is_cuda:
        value = value.cpu()
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return np.asarray(value)


def sweep(texts, convert, first, second):
    """Returns the steps that were refused, once the others have all agreed."""

    def make():
        rng = np.random.default_rng(0)
        arrays = {
            "x": sweeps.values(rng, first, (12, 16)),
            "y": sweeps.values(rng, second, (12, 16)),
            "r": sweeps.values(rng, second, (16,)),
            "z": sweeps.values(rng, second, (), is_tame=True),
            "a": sweeps.values(rng, first, (12, 16), is_tame=True),
            "b": sweeps.values(rng, second, (12, 16), is_tame=True),
            "i": np.array([2, 0, 2]),
        }
        converted = {name: convert(np.asarray(each)) for name, each in arrays.items()}
        return converted | {"k": 7, "f": 0.7, "n": 300}

    names = {"np": np, "ac": ac, "torch": torch, "T": T, "jnp": jnp, "put": put}
    names |= {name: getattr(operator, name) for name in ("iadd", "imul", "itruediv")}
    *wrong, refused = sweeps.differences(texts[:: 1 if RUNS_ALL else 5], names, make, to_numpy)
    assert not wrong, "\n".join(wrong)
    return refused


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Both libraries round some steps in another way on a GPU."""
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.mark.parametrize(("first", "second"), CASES)
def test_torch(first, second, device):
    # Where the quotient overflows, torch's remainder is NaN in its vectors and right after them.
    texts = [re.sub(r"(% |fmod\()[xyr]\b", r"\1b", n) for n in (*OPERATORS, *METHODS, *TORCH)]
    if device == "gpu":
        # There, torch's answer to a bad index ends the process's use of the GPU.
        texts.remove("x.gather(1, -i[None])")
    with torch.device(device.replace("gpu", "cuda")):
        refused = sweep(texts, to_torch, first, second)
    assert not [step for step in refused if not re.search(TORCH_MAY_REFUSE, step)]


@pytest.mark.parametrize(("first", "second"), CASES)
def test_jax(first, second, device):
    texts = [*OPERATORS, *METHODS, *JAX]
    if device == "gpu":
        # Which of several NaNs XLA finds there follows the order of its threads.
        texts = [re.sub(r"x(?=\.arg)", "a", each) for each in texts]
    with jax_x64("64" in first + second), jax.default_device(device):
        refused = sweep(texts, jnp.asarray, first, second)
    assert not [step for step in refused if not re.search(JAX_MAY_REFUSE, step)]


def test_jax_on_a_gpu_that_divides_roughly(monkeypatch):
    rough = (Op.DIV_FULL, Op.SQRT_APPROX)
    quirks = like_jax._Quirks(False, False, False, False, True, rough)
    monkeypatch.setattr(like_jax, "_probed", lambda *_: quirks)
    steps = fuse(lambda x, y: (x / y, x / 255, x**-1, x // y, jnp.sqrt(x)))
    kernel = ac.compile(steps, jnp.ones(8), jnp.ones(8), target="sm_90")
    assert {"div.full.f32", "sqrt.approx.f32"} <= {*kernel.source("ptx").split()}
    assert "div.rn" not in kernel.source("ptx")


def test_jax_that_keeps_a_scalar_divisor_wide(monkeypatch):
    quirks = like_jax._Quirks(False, False, False, False, True, ())
    monkeypatch.setattr(like_jax, "_probed", lambda *_: quirks)
    x = np.arange(1, 99).astype(ml_dtypes.bfloat16)
    wide, tenth = x.astype("float32"), np.float32(0.1)
    found = fuse(lambda x: (x / 0.1, 0.1 / x, x % 0.1))(jnp.asarray(x))
    for got, wanted in zip(found, (wide / tenth, tenth / wide, wide % tenth), strict=True):
        assert got.dtype == x.dtype
        assert np.array_equal(got, wanted.astype(x.dtype))
