"""`assert_close` on tensors and on nested containers of them."""

import collections
import copy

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
