"""`ac.testing` raises when the original does, and the same type of exception."""

import collections
import inspect
import itertools
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.testing import like_numpy, like_torch, verdict
from tests import backends
from tests.testing import cases
from tests.testing.cases import outcome, pick, tensor

ORIGINALS = {
    "assert_close": torch.testing.assert_close,
    "assert_allclose": np.testing.assert_allclose,
    "assert_array_equal": np.testing.assert_array_equal,
}
SWEPT = {
    "assert_close": ["float32", "bfloat16", "int64", "complex64", "int64 float16"],
    "assert_allclose": ["float32", "float16", "complex128", "float32 int64"],
    "assert_array_equal": ["float32", "int64 uint64"],
}
if backends.RUNS_ALL:
    for name, swept in SWEPT.items():
        known = dtypes.DTYPES if name == "assert_close" else cases.NUMPY_DTYPES
        mixed = [" ".join(each) for each in itertools.permutations(known, 2)]
        swept[:] = dict.fromkeys([*swept, *known, *mixed[::7]])
ROUNDS = 40 if backends.RUNS_ALL else 8


@pytest.fixture(autouse=True)
def no_messages(monkeypatch):
    """A message takes three more kernels for each dtype, and has its own tests."""
    monkeypatch.setattr(like_numpy, "_remarks", lambda *_: [])
    monkeypatch.setattr(like_torch, "_message", lambda *_: "")


@pytest.fixture
def delegated(monkeypatch):
    """Lists the calls that reach an original."""
    calls = []

    def spy(original):
        return lambda *given, **named: calls.append(given) or original(*given, **named)

    for name, original in ORIGINALS.items():
        monkeypatch.setattr(
            torch.testing if name == "assert_close" else np.testing, name, spy(original)
        )
    return calls


def check(name, *operands, **options):
    wanted = outcome(ORIGINALS[name], *operands, **options)
    assert outcome(getattr(ac.testing, name), *operands, **options) is wanted, (operands, options)
    return wanted


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_signature_is_the_originals(name):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(f).parameters.values()]
        for f in (getattr(ac.testing, name), ORIGINALS[name])
    )
    assert ours == theirs


@pytest.mark.parametrize(("name", "types"), [(n, each) for n in SWEPT for each in SWEPT[n]])
def test_pairs_on_the_edge_of_a_tolerance(name, types, delegated):
    rng, types, seen = np.random.default_rng(0), (types.split() * 2)[:2], collections.Counter()
    for _ in range(ROUNDS):
        rtol, atol = pick(rng, cases.RTOLS), pick(rng, cases.ATOLS)
        options = {"rtol": rtol, "atol": atol, "equal_nan": bool(rng.integers(2))}
        if name == "assert_array_equal":
            rtol, atol, options = 0, 0, {}
        for pair in cases.among_zeros(rng, cases.pairs(rng, types, rtol, atol, 30)):
            if name == "assert_close":
                seen[check(name, *map(tensor, pair), check_dtype=False, **options)] += 1
            else:
                seen[check(name, *pair, **options)] += 1
    if {*types}.isdisjoint(dtypes.FLOAT8):
        assert seen[None]
        assert seen[AssertionError]
        # Only a complex pair on the very edge is left to the original.
        assert len(delegated) <= (0 if {*types}.isdisjoint(dtypes.COMPLEX) else 0.8 * seen.total())


@pytest.mark.parametrize("dtype", dtypes.DTYPES)
def test_torchs_default_tolerances(dtype, monkeypatch):
    judged, x = [], torch.zeros(2, dtype=getattr(torch, dtype))
    monkeypatch.setattr(like_torch, "passes", lambda case: judged.append(case) or True)
    ac.testing.assert_close(x, x)
    assert [(n.rtol, n.atol) for n in judged] == [torch.testing._comparison.default_tolerances(x)]


def test_integers_are_measured_in_torchs_default_dtype():
    pair = torch.full((cases.LENGTH,), 2**24 + 1), torch.full((cases.LENGTH,), 2**24)
    assert check("assert_close", *pair, rtol=0, atol=0.5) is None
    torch.set_default_dtype(torch.float64)
    try:
        assert check("assert_close", *pair, rtol=0, atol=0.5) is AssertionError
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_numpy_tolerance_is_not_rounded_to_the_arrays_dtype():
    pair = np.full(9, 0.1, "float32"), np.zeros(9, "float32")
    assert check("assert_allclose", *pair, atol=0.1) is None
    assert check("assert_allclose", *pair, atol=np.float64(0.1)) is AssertionError


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torchs_rule_on_a_gpu(dtype, cuda):
    rng, same, seen = np.random.default_rng(1), getattr(torch, dtype), collections.Counter()
    rule = like_torch.rule_for(same, same, torch.float32, False, True)
    for pair in cases.among_zeros(rng, cases.pairs(rng, (dtype, dtype), 0.016, 0.3371, 120)):
        found = verdict.passes(verdict.Case(rule, *cuda.put(*pair), 0.016, 0.3371, True))
        wanted = torch.isclose(*map(tensor, pair), 0.016, 0.3371, True).all().item()
        assert found in (wanted, None)
        seen[found] += 1
    assert min(seen[True], seen[False]) > 10
    assert seen[None] <= (10 if dtype == "bfloat16" else 0)


def some_pairs(values):
    """Each value with itself and with some of the others, or in a long run with all."""
    pairs = [*itertools.permutations(values, 2)][:: 1 if backends.RUNS_ALL else 3]
    return [*zip(values, values, strict=True), *pairs]


class Sub(torch.Tensor):
    pass


def torch_leaves():
    x = torch.arange(12.0).reshape(3, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        odd = [torch.quantize_per_tensor(x + n, 1.0, 0, torch.quint8) for n in (0, 1)]
        odd += [x.to_sparse_csr(), torch.nested.nested_tensor([x, x])]
    return [
        *(x, x.clone(), x + 1, x + 1e-6, x / x, x[:2], x[:0], x.T.contiguous().T),
        *(torch.nn.Parameter(x), x.as_subclass(Sub), torch._neg_view(-x), x.long(), x.to("meta")),
        *(x.to_sparse(), (x * 2).to_sparse(), torch._efficientzerotensor(3, 4), *odd),
        *(x[0, 1], x[0, 2], x.numpy(), x.numpy() + 1, x.numpy()[::-1], np.array(["a"])),
        *(1, 1.0, 1.1, True, np.float32(1), 1j, None, "a", b"a", [], {}, object()),
    ]


TORCH_OPTIONS = [
    *[{}] * 8,
    *({name: False} for name in ("allow_subclasses", "check_device", "check_layout")),
    *({"equal_nan": each} for each in (True, 1)),
    *({"rtol": 0.1, "atol": each} for each in (1, np.float32(1), torch.tensor(1.0), np.inf)),
    *({"rtol": 0.1, "atol": each} for each in (None, -1, np.nan, "1", torch.ones(4), 2**70)),
    {"rtol": 0, "atol": 0},
    {"check_stride": True},
    *({"msg": each} for each in ("text", str.upper, lambda: None, 3)),
]


def test_torchs_containers_options_and_kinds_of_tensor():
    rng, leaves, seen = np.random.default_rng(2), torch_leaves(), collections.Counter()

    def tree(depth):
        if not depth or rng.random() < 0.3:
            one = pick(rng, leaves[: pick(rng, [2, 10, None])])
            return one, pick(rng, [one, one, pick(rng, leaves[:10]), pick(rng, leaves)])
        sides = zip(*(tree(depth - 1) for _ in range(rng.integers(1, 4))), strict=True)
        kinds = [list, tuple, lambda items: dict(zip(("b", 0, "a"), items, strict=False))]
        kind = pick(rng, kinds)
        one, other = sides
        return kind(one), pick(rng, [kind] * 20 + kinds)(other[rng.random() < 0.03 :])

    for pair in some_pairs(leaves):
        seen[check("assert_close", *pair, **pick(rng, TORCH_OPTIONS))] += 1
    for _ in range(30 * ROUNDS):
        seen[check("assert_close", *tree(2), **pick(rng, TORCH_OPTIONS))] += 1
    assert {None, AssertionError, TypeError, ValueError, RuntimeError} <= {*seen}


class AlwaysEqual(np.ndarray):
    def __eq__(self, other):
        return True


def numpy_operands():
    x = np.ones((3, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        matrices = np.matrix(x), np.matrix(x + 1)
    return [
        *(x, x + 1, x + 1e-9, x * np.nan, x * np.inf, x[:1], x[:0], x.astype(">f8"), x.tolist()),
        *(1.0, 2.0, np.nan, np.inf, np.ma.masked, np.ma.array(x + np.eye(3, 4), mask=np.eye(3, 4))),
        *(*matrices, (x + 1).view(AlwaysEqual), x.astype(object), x.astype("longdouble")),
        *(x.astype("M8[s]"), (x * np.nan).astype("m8[s]"), x.astype("m8[s]"), x.astype(str)),
        *(cases.cast(x * np.nan, "bfloat16"), torch.ones(3, 4).double(), None, [[1], []], 2**70),
    ]


NUMPY_OPTIONS = [{}, {}, {"strict": True}, {"verbose": False}, {"err_msg": 3}, {"err_msg": "a\nb"}]
TOLERANCES = [{}, {}, {}, {"equal_nan": False}]
TOLERANCES += [{"atol": n} for n in (1, -1, np.inf, np.nan, np.ones(4), np.ones(1), "1", 2**70)]


@pytest.mark.parametrize("name", ["assert_allclose", "assert_array_equal"])
def test_numpys_options_and_kinds_of_array(name):
    with np.errstate(all="ignore"):
        rng, operands, seen = np.random.default_rng(3), numpy_operands(), collections.Counter()
    for pair in some_pairs(operands) * (ROUNDS // 8):
        options = pick(rng, NUMPY_OPTIONS)
        options = options | (pick(rng, TOLERANCES) if name == "assert_allclose" else {})
        seen[check(name, *pair, **options)] += 1
    assert {None, AssertionError, TypeError, ValueError} <= {*seen}


def test_tensors_beside_other_leaves_do_not_go_to_the_original(delegated):
    x = torch.ones(3, 4)
    ac.testing.assert_close({"w": [x, x], "step": 3}, {"w": (x, x.clone()), "step": 3})
    assert delegated == [((3,), (3,))]


def test_other_names_are_the_originals():
    assert ac.testing.assert_equal is np.testing.assert_equal
    assert ac.testing.make_tensor is torch.testing.make_tensor
    with pytest.raises(AttributeError, match="assert_nothing"):
        _ = ac.testing.assert_nothing


def test_it_loads_on_demand_and_numpys_functions_leave_torch_out():
    program = """
import sys, akg_compare as ac
assert "akg_compare.testing" not in sys.modules
ac.testing.assert_allclose([[1.0] * 4] * 3, 1.0)
ac.testing.assert_array_equal("a", "a")
ac.testing.assert_equal(1, 1)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
