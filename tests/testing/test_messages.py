"""A failure keeps the original's phrases, and says where it is."""

import re

import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare.testing import failure, like_torch
from akg_compare.testing.verdict import Case


def message(function, *operands, **options):
    with pytest.raises(AssertionError) as caught:
        function(*operands, **options)
    assert caught.type is AssertionError
    return str(caught.value)


def wrong_tile():
    """The largest error, at [0, 0], is within the tolerance."""
    expected = np.full((8, 40), 2, "float32")
    expected[0, 0] = 2**24
    actual = expected.copy()
    actual[0, 0] += 2
    actual[2:5, 32:] += 0.5
    actual[3, 35] += 0.5
    return actual, expected


def lines_of_wrong_tile():
    actual, expected = (each.astype(float) for each in wrong_tile())
    snr = 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))
    return [
        "Worst pair: [3, 35]: 3.0 (ACTUAL), 2.0 (DESIRED)",
        "First 5 mismatches are at indices:",
        *(f" [2, {n}]: 2.5 (ACTUAL), 2.0 (DESIRED)" for n in range(32, 37)),
        "Every mismatch is within [2:5, 32:40]",
        f"SNR: {snr:.1f} dB",
    ]


def test_torchs_message_is_kept_and_added_to():
    pair = [{"layer": [None, torch.from_numpy(each)]} for each in wrong_tile()]
    ours = message(ac.testing.assert_close, *pair).splitlines()
    theirs = message(torch.testing.assert_close, *pair).splitlines()
    assert ours == [*theirs[:5], *lines_of_wrong_tile(), *theirs[5:]]


def test_msg_replaces_the_message_or_edits_it():
    pair = [*map(torch.from_numpy, wrong_tile())]
    assert message(ac.testing.assert_close, *pair, msg="mine") == "mine"
    plain = message(ac.testing.assert_close, *pair)
    assert message(ac.testing.assert_close, *pair, msg=str.upper) == plain.upper()


def test_the_first_of_several_failures_is_named():
    actual, expected = map(torch.from_numpy, wrong_tile())
    for other in ((actual, expected), (1, 2), (actual, expected[1:])):
        sides = (
            {"b": last, "a": first} for first, last in zip((actual, expected), other, strict=True)
        )
        assert message(ac.testing.assert_close, *sides).endswith("item ['a']")


def test_numpys_message_is_kept_and_added_to():
    options = {"rtol": 1e-6, "err_msg": "in the last tile"}
    ours = message(ac.testing.assert_allclose, *wrong_tile(), **options)
    theirs = message(np.testing.assert_allclose, *wrong_tile(), **options)
    as_numbers = re.sub(r"(violations: \d+)\.$", r"\1", theirs, flags=re.M)
    assert {*as_numbers.splitlines(), *lines_of_wrong_tile()} == {*ours.splitlines()}
    assert "ACTUAL: " not in message(ac.testing.assert_allclose, *wrong_tile(), verbose=False)


@pytest.mark.parametrize(
    ("one", "other", "phrase"),
    [
        (np.nan, 2, "nan location mismatch"),
        (2, np.inf, "inf location mismatch"),
        (-np.inf, np.inf, "inf values mismatch"),
    ],
)
def test_a_nan_or_an_infinity_is_the_worst_pair(one, other, phrase):
    actual, expected = wrong_tile()
    actual[6, 1], expected[6, 1] = one, other
    # Older releases of NumPy word an infinity's mismatch otherwise.
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        assert phrase in message(np.testing.assert_allclose, actual, expected)
    ours = message(ac.testing.assert_allclose, actual, expected)
    assert re.findall(r"\w+ (?:location|values) mismatch", ours) == [phrase]
    assert "Worst pair: [6, 1]" in ours


def test_the_count_is_the_verdicts_own():
    """The first pair passes in float32, and would fail in float64."""
    actual, expected = np.zeros((2, 8, 40), "float32")
    actual[0, :2] = 0.1, 1
    ours = message(ac.testing.assert_allclose, actual, expected, atol=0.1)
    assert "Mismatched elements: 1 / 320" in ours
    assert "within [0:1, 1:2]" in ours


def test_large_integers_against_one_number():
    ours = message(ac.testing.assert_array_equal, [[-1, 2**63 - 1], [-1, 2]], -1)
    assert ours.startswith("\nArrays are not equal\n\nMismatched elements: 2 / 4 (50%)")
    assert f"Worst pair: [0, 1]: {2**63 - 1} (ACTUAL), -1 (DESIRED)" in ours


@pytest.mark.parametrize("desired", [np.ones(3), np.ones(2, "float32")])
def test_other_shapes_and_dtypes_get_the_originals_message(desired):
    ours, theirs = (
        message(each.assert_array_equal, np.ones(2), desired, "why", strict=True)
        for each in (ac.testing, np.testing)
    )
    assert ours == theirs


def test_a_failure_on_a_gpu(cuda):
    rule = like_torch.rule_for(*[torch.float32] * 3, False, True)
    found = failure.Failure(Case(rule, *cuda.put(*wrong_tile()), 1.3e-6, 1e-5, False))
    assert (found.mismatches, found.whereabouts()) == (24, lines_of_wrong_tile())
