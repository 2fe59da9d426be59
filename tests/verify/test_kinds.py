"""The SNR of a whole model and of its kinds of layer, against that of the joined tensors."""

import math

import numpy as np
import pytest

import akg_compare as ac


def snr(actual, expected, part=""):
    got, wanted = (np.hstack([n[k] for k in n if part in k]) for n in (actual, expected))
    return 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum())


def model():
    random, noise = np.random.default_rng(0), {"q_proj": 0.01, "down_proj": 0.1, "norm": 0}
    expected, actual = {}, {}
    for layer in range(3):
        for kind, size in noise.items():
            name = f"layers.{layer}.{kind}.weight"
            expected[name] = random.normal(0, layer + 1, 20 * layer + 9)
            actual[name] = expected[name] + random.normal(0, size, expected[name].shape)
    return actual, expected


@pytest.mark.parametrize("unit", [1, 1e-200])
def test_the_sums_are_pooled(unit):
    actual, expected = model()
    sides = ({n: each * unit for n, each in side.items()} for side in (actual, expected))
    result = ac.diff_all(*(side | {"step": np.int64([10**9])} for side in sides), min_snr=10)
    whole, down, q = (snr(actual, expected, part) for part in ("", "down_proj", "q_proj"))
    assert result.snr_db == pytest.approx(whole)
    assert [*result.snr_db_by_kind] == ["down_proj", "q_proj", "norm"]
    assert [*result.snr_db_by_kind.values()] == pytest.approx([down, q, math.inf])
    assert f"SNR: {whole:.1f} dB in all; down_proj {down:.1f}, q_proj {q:.1f}\n" in str(result)
    assert result.to_dict()["snr_db"] == result.snr_db
    assert result.to_dict()["snr_db_by_kind"] == result.snr_db_by_kind | {"norm": "inf"}


def test_a_nan_is_not_hidden_and_equal_models_get_no_line():
    actual, expected = model()
    actual["layers.1.norm.weight"][0] = np.nan
    result = ac.diff_all(actual, expected)
    assert result.snr_db == result.snr_db_by_kind["norm"] == -math.inf
    assert "dB in all" not in str(ac.diff_all(expected, expected))
    assert ac.diff_all({"a": 1}, {"a": 1}).snr_db is None
