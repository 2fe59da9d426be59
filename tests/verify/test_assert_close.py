"""`assert_close` on tensors and on nested containers of them."""

import collections
import copy
import dataclasses
import pickle

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

import akg_compare as ac


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        ac.assert_close(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "options", [{"rtol": 0.5, "atol": 0}, {"rtol": 0, "atol": 2}, {"rtol": 0.25, "atol": 1}]
)
def test_tolerances_are_those_of_numpy(options):
    expected = np.array([1.0, 4.0])
    for value in (5.9, 6.0, 6.1):
        actual = np.array([1.0, value])
        if np.allclose(actual, expected, **options):
            ac.assert_close(actual, expected, **options)
        else:
            assert "1 of 2 elements mismatch" in failure(actual, expected, **options)


def test_nan_matches_only_on_request():
    nested = {"x": np.array([np.nan, 1.0])}
    assert "NaN" in failure(nested, nested)
    ac.assert_close(nested, nested, equal_nan=True)


def test_every_failing_leaf_is_reported_by_its_path():
    ones = np.ones(3)
    actual = {
        "good": ones,
        "layers": [{"w": ones + 1}, {"w": ones}, {"w": np.ones((3, 1))}, ones],
        "extra": ones,
        "name": "relu",
        "head": {"w": ones},
        7: None,
    }
    expected = {
        "missing": ones,
        "layers": ({"w": ones}, {"w": ones}, {"w": ones}),
        "good": ones,
        "name": "gelu",
        "head": ones,
        7: ones,
    }
    lines = [line for line in failure(actual, expected).splitlines() if not line.startswith(" ")]
    assert lines == [
        "8 of 10 leaves differ",
        "['layers'][0]['w']: Different: 3 of 3 elements mismatch (100%)",
        "['layers'][2]['w']: shape (3, 1), expected (3,)",
        "['layers'][3]: only in actual",
        "['extra']: only in actual",
        "['name']: 'relu', expected 'gelu'",
        "['head']: type dict, expected ndarray",
        "[7]: type NoneType, expected ndarray",
        "['missing']: only in expected",
    ]


def test_a_list_of_numbers_is_one_tensor():
    assert "at (1,): actual 5.0, expected 2.0" in failure([1.0, 5.0], (1.0, 2.0))
    ac.assert_close([[1.0, 2.0], [3.0, 4.0]], np.array([[1.0, 2.0], [3.0, 4.0]]))
    assert "(2, 1)" in failure([[1.0], [2.0]], np.array([1.0, 2.0]))


def test_an_int_beside_a_float_is_not_rounded():
    assert "[0]: Different" in failure([2**60 + 1, 0.5], [2**60, 0.5])


def test_shapes_do_not_broadcast():
    assert failure(np.ones((1, 3)), np.ones(3)) == "shape (1, 3), expected (3,)"
    assert "(3,)" in failure(np.ones(3), 1.0)


def test_a_defaultdict_gains_no_keys():
    actual = collections.defaultdict(float)
    assert "only in expected" in failure(actual, {"x": 0.0})
    assert not actual


def test_models_and_optimizers_of_torch():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    actual = {"model": dict(model.named_parameters()), "optimizer": optimizer.state_dict()}
    expected = copy.deepcopy(actual)
    ac.assert_close(actual, expected)

    with torch.no_grad():
        model.bias[1] += 1
    message = failure(actual, expected)
    assert "['model']['bias']: Different: 1 of 2" in message
    assert "weight" not in message


def test_a_leaf_that_is_no_tensor_is_named():
    with pytest.raises(ac.DTypeError, match=r"at \['a'\]\[0\]"):
        ac.assert_close({"a": [object()]}, {"a": [object()]})


def test_a_cycle_is_refused_but_sharing_is_not():
    shared = {"w": np.ones(2)}
    ac.assert_close([shared, shared], [shared, shared])
    shared["self"] = shared
    with pytest.raises(ac.ShapeError, match=r"contain themselves at \['self'\]"):
        ac.assert_close(shared, shared)


def test_nesting_has_a_limit():
    nested = np.ones(2)
    for _ in range(64):
        nested = [nested]
    ac.assert_close(nested, nested)
    with pytest.raises(ac.ShapeError, match="deeper than 64"):
        ac.assert_close([nested], [nested])


def test_pytest_points_at_the_caller():
    with pytest.raises(AssertionError) as caught:
        ac.assert_close(np.ones(2), np.zeros(2))
    assert [entry.name for entry in caught.traceback.filter(caught)] == [
        "test_pytest_points_at_the_caller"
    ]


# The error is 0.1 in one of four pairs: 26.02 dB, a cosine of 0.99911, and 1,678,000 steps or so.
NOISY, CLEAN = np.float32([1, 1, 1, 0.9]), np.ones(4, "float32")


@pytest.mark.parametrize(
    ("gate", "passing", "failing", "words"),
    [
        ("min_snr", 26, 26.1, "SNR 26.0206 dB is under 26.1 dB"),
        ("min_cosine", 0.999, 0.9992, "is under 0.9992"),
        ("max_ulp", 1_677_722, 1_677_721, "max ULP 1,677,722 is over 1,677,721"),
        ("max_mismatch_share", 0.25, 0.24, "mismatch share 0.25 is over 0.24"),
    ],
)
def test_a_gate_replaces_the_tolerance(backend, gate, passing, failing, words):
    backend.run(ac.assert_close, NOISY, CLEAN, **{gate: passing})
    with pytest.raises(AssertionError, match=f"{words}\n  required: "):
        backend.run(ac.assert_close, NOISY, CLEAN, **{gate: failing})


def test_all_gates_must_hold_and_none_excuses_a_nan():
    assert "SNR" in failure(NOISY, CLEAN, min_snr=30, min_cosine=0.5).splitlines()[0]
    assert "SNR" in failure(NOISY, CLEAN, atol=1, min_snr=30).splitlines()[0]
    for special in np.nan, np.inf:
        assert "in 1 of the pairs" in failure(NOISY * [1, 1, 1, special], CLEAN, min_snr=-9)


@pytest.mark.parametrize(
    "option",
    [{"min_snr": np.nan}, {"min_snr": "9"}, {"min_cosine": 99}, {"max_ulp": -1}, {"msg": 3}],
)
def test_a_gate_that_means_nothing_is_refused(option):
    with pytest.raises(ac.OptionError, match=f"{next(iter(option))} is"):
        ac.assert_close(CLEAN, CLEAN, **option)


def test_dtypes_are_checked_on_request():
    ac.assert_close(CLEAN.astype("float16"), CLEAN)
    ac.assert_close(CLEAN, CLEAN, check_dtype=True)
    message = failure([CLEAN.astype("float16")], [CLEAN], check_dtype=True)
    assert "[0]: Different: dtype float16, expected float32" in message


def test_a_message_goes_first_or_rewrites_ours():
    assert failure(NOISY, CLEAN, msg="step 3").startswith("step 3\nDifferent: 1 of 4")
    assert failure(NOISY, CLEAN, msg=str.upper).startswith("DIFFERENT: 1 OF 4")


def test_the_error_has_every_row_and_pickles():
    with pytest.raises(AssertionError) as caught:
        ac.assert_close({"b": NOISY, "a": CLEAN}, {"a": CLEAN, "b": CLEAN})
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert [(row.name, row.status) for row in result.rows] == [("a", "same"), ("b", "different")]
    assert result.rows[1].report.worst_index == (3,)


Pair = collections.namedtuple("Pair", "keys values")


class Cache:
    """As a language model's, it has a length and items, but is no array."""

    def __init__(self, values):
        self.layers, self.dtype, self.kind = [Pair(CLEAN, values)], CLEAN.dtype, Pair

    def __len__(self):
        return 1

    def __getitem__(self, at):
        return [(self.layers[at], None)]


@dataclasses.dataclass
class Output:
    logits: np.ndarray
    cache: Cache
    loss: float | None = None
    seconds: float = dataclasses.field(default=0.0, compare=False)


def test_dataclasses_named_tuples_and_the_objects_in_a_models_output():
    ac.assert_close(Output(CLEAN, Cache(CLEAN)), Output(CLEAN, Cache(CLEAN)))
    assert ".seconds" in failure(Output(CLEAN, Cache(CLEAN), None, 3), Output(CLEAN, Cache(CLEAN)))
    message = failure(Output(CLEAN, Cache(NOISY), 1.0), Output(CLEAN, Cache(CLEAN)))
    assert "\n.cache.layers[0].values: Different: 1 of 4" in message
    assert "\n.loss: type float, expected NoneType" in message
    ac.assert_close(Pair(CLEAN, NOISY), (CLEAN, NOISY))
    assert failure(Output(CLEAN, Cache(CLEAN)), CLEAN) == "type Output, expected ndarray"


class Slotted:
    __slots__ = ("values",)


class Named(Slotted):
    def __init__(self, values):
        self.values, self.name = values, "a"


def test_no_part_of_an_object_is_passed_over():
    assert ".values: Different" in failure(Named(NOISY), Named(CLEAN))
    assert "type Other, expected Named" in failure(type("Other", (Named,), {})(CLEAN), Named(CLEAN))


def test_an_object_that_exports_a_column_is_that_column():
    pyarrow = pytest.importorskip("pyarrow")
    column = pyarrow.array([1.0, None])
    holder = type("Holder", (), {"__arrow_c_array__": column.__arrow_c_array__})()
    holder.column = column
    ac.assert_close(holder, column)


@pytest.mark.parametrize(("dtype", "top"), [("float16", 65504), ("float8_e4m3fn", 448)])
def test_clipping_is_more_than_one_step(dtype, top):
    exact = np.float32([100, top, 3e6])
    clipped = np.minimum(exact, top).astype(dtype)
    ac.assert_close(clipped[:2], exact[:2], max_ulp=0)
    assert "max ULP" in failure(clipped, exact, max_ulp=1000).splitlines()[0]
    assert ac.diff_all({"a": clipped}, {"a": exact}).first_divergence == "a"
