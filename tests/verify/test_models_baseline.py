"""`baseline=` and `where=` over containers, recordings and files, against NumPy in float64."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.models import streaming
from akg_compare.verify.models.page import content

MASK = np.int64([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
NAMES = [f"layers.{n}" for n in range(4)]


def noisy(seed, errors, junk=0.0):
    """Return a run whose layers have errors of these sizes, with `junk` on its padding."""
    values, noise = (np.random.default_rng(n).normal(size=(4, 2, 5, 64)) for n in (0, seed))
    layers = values + noise * np.reshape(errors, (-1, 1, 1, 1))
    layers[:, MASK == 0] += junk
    return dict(zip(NAMES, layers.astype("float32"), strict=True))


NOISE = np.array([0.001, 0.004, 0.01, 0.02])
EXPECTED, BASELINE = noisy(1, NOISE * 0), noisy(1, NOISE, 7)
RIGHT, WRONG = noisy(2, NOISE, np.nan), noisy(2, NOISE * [1, 1, 3, 3], np.nan)
BOTH = {"baseline": BASELINE, "where": MASK}


def ratios(actual):
    def norms(side):
        return [np.linalg.norm((side[n].astype(float) - EXPECTED[n])[MASK == 1]) for n in NAMES]

    return pytest.approx(np.divide(norms(actual), norms(BASELINE)), rel=1e-9)


@pytest.fixture
def paths(tmp_path):
    for name, side in {"a": WRONG, "e": EXPECTED, "b": BASELINE}.items():
        save_file(side, tmp_path / f"{name}.safetensors")
    np.save(tmp_path / "mask.npy", MASK)
    return [
        str(tmp_path / n) for n in ("a.safetensors", "e.safetensors", "b.safetensors", "mask.npy")
    ]


def test_a_fault_under_the_jump_is_found_and_a_right_port_passes():
    assert ac.diff_all(RIGHT, EXPECTED, **BOTH).ok
    result = ac.diff_all(WRONG, EXPECTED, **BOTH)
    assert [row.ok for row in result.rows] == [True, True, False, False]
    assert [row.report.error_ratio for row in result.rows] == ratios(WRONG)
    assert (result.first_divergence, result.masked, result.unmasked) == ("layers.2", NAMES, [])
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


@pytest.mark.exhaustive
def test_the_page_draws_only_what_the_mask_keeps():
    result = ac.diff_all(WRONG, EXPECTED, **BOTH)
    pictures = content.of(result, result.sorted())["pictures"]
    assert [each["noNumber"] for each in pictures] == [0] * 4
    assert "highest error ratio" in result._repr_html_()


@pytest.mark.exhaustive
@pytest.mark.parametrize("stored", ["aebm", "ae", "b", "eb"])
def test_files_are_read_in_blocks_and_agree_with_memory(paths, monkeypatch, stored):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 4 * 128)
    given = zip("aebm", paths, (WRONG, EXPECTED, BASELINE, MASK), strict=True)
    actual, expected, baseline, where = (path if n in stored else own for n, path, own in given)
    with pytest.raises(AssertionError, match=r"2 of 4 leaves differ\n.*: layers\.2") as caught:
        ac.assert_close(actual, expected, baseline=baseline, where=where)
    reports = [row.report for row in caught.value.result.rows]
    assert [each.error_ratio for each in reports] == ratios(WRONG)
    assert {each.size for each in reports} == {8 * 64}


def test_the_command_shows_the_ratio(paths, capsys):
    words = ["diff", *paths[:2], "--baseline", paths[2], "--where", paths[3]]
    assert main([*words, "--json", "--sort", "order"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [row["error_ratio"] for row in found["tensors"]] == ratios(WRONG)
    assert (found["first_divergence"], found["masked"]) == ("layers.2", NAMES)
    assert main([*words, "--sort", "order"]) == 1
    title, *lines, verdict = capsys.readouterr().out.splitlines()
    assert title.split()[:4] == ["tensor", "status", "error", "ratio"]
    assert lines[2].split()[2] == f"{found['tensors'][2]['error_ratio']:.2f}"
    assert f"highest error ratio {max(n['error_ratio'] for n in found['tensors']):.3g}" in verdict
    assert main([*words, "--exclude", "layers.[23]"]) == 0


def test_nested_containers_and_bare_tensors(tmp_path):
    def nested(side):
        return {"hidden": tuple(side.values()), "name": "model"}

    # Text needs no baseline.
    baseline = {"hidden": [*BASELINE.values()]}
    ac.assert_close(nested(RIGHT), nested(EXPECTED), baseline=baseline, where=MASK)
    with pytest.raises(AssertionError, match=r"\['hidden'\]\[2\]: Different: RMSE is"):
        ac.assert_close(nested(WRONG), nested(EXPECTED), baseline=baseline, where=MASK)
    right, wrong, expected, known = (n["layers.3"] for n in (RIGHT, WRONG, EXPECTED, BASELINE))
    ac.assert_close(right, expected, baseline=known, where=MASK[..., None] == 1)
    with pytest.raises(AssertionError, match="times the baseline's"):
        ac.assert_close(wrong, expected, baseline=known, where=MASK[..., None] == 1)
    files = [tmp_path / f"{name}.npy" for name in "aeb"]
    for path, values in zip(files, (right, expected, known), strict=True):
        np.save(path, values)
    assert ac.diff_all(*files[:2], baseline=files[2], where=MASK).ok


def test_gates_hold_too_and_tolerances_decide_where_the_baseline_is_exact():
    assert ac.diff_all(RIGHT, EXPECTED, min_snr=30, **BOTH).ok
    gated = ac.diff_all(RIGHT, EXPECTED, min_snr=37, **BOTH)
    assert [row.ok for row in gated.rows] == [True, True, True, False]
    assert gated.first_divergence is None
    for loose in {"min_snr": 10}, {"atol": 1}, {"max_mismatch_share": 1}:
        assert ac.diff_all(WRONG, EXPECTED, **loose, **BOTH).first_divergence == "layers.2"
    exact = BOTH | {"baseline": BASELINE | {"layers.1": EXPECTED["layers.1"]}}
    result = ac.diff_all(RIGHT, EXPECTED, **exact)
    assert [row.ok for row in result.rows] == [True, False, True, True]
    assert "sets no limit, every pair within rtol=1.3e-06" in result.required
    assert ac.diff_all(RIGHT, EXPECTED, atol=0.1, **exact).ok


def test_the_rounding_of_one_huge_value_is_no_divergence():
    def with_first(side, value):
        own = side["layers.0"].copy()
        own[0, 0, 0] = value
        return side | {"layers.0": own}

    huge = np.float32(2**24)
    expected, baseline = with_first(EXPECTED, huge), with_first(BASELINE, huge)
    for error, named in (2, "layers.2"), (2000, "layers.0"):
        actual = with_first(WRONG, huge + error)
        result = ac.diff_all(actual, expected, baseline=baseline, where=MASK)
        assert (result.rows[0].ok, result.first_divergence) == (False, named)


@pytest.mark.exhaustive
@pytest.mark.parametrize("heads", [3, 5])
def test_scores_are_compared_whole_until_they_get_a_mask(heads):
    scores = np.ones((2, heads, 5, 5), "float32")
    padded = scores.copy()
    padded[1, :, :2] = 0
    sides = {"scores": padded} | WRONG, {"scores": scores} | EXPECTED
    baseline = {"scores": scores} | BASELINE
    result = ac.diff_all(*sides, baseline=baseline, where=MASK)
    assert (result.unmasked, result.rows[0].ok) == (["scores"], False)
    assert result.first_divergence == "layers.2"
    assert "compared whole: scores" in str(result)
    assert "the mask does not fit: scores" in str(result)
    alone = ac.diff_all(*sides, baseline=baseline, where=MASK, exclude="layers.[23]")
    assert alone.first_divergence == "scores"
    own = ac.diff_all(*sides, baseline=baseline, where={"*": MASK, "sc*": MASK[:, None]})
    assert (own.unmasked, own.rows[0].status) == ([], "same")


@pytest.mark.parametrize("compare", [ac.diff_all, ac.assert_close])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": {"other": MASK}}, r"baseline lacks layers\.0, .* has other instead"),
        ({"baseline": BASELINE | {"layers.1": None}}, r"baseline lacks layers\.1;"),
        ({"baseline": BASELINE | {"layers.1": MASK}}, r"has shape \(2, 5\) at layers\.1"),
        ({"baseline": "no-such.safetensors"}, "no-such"),
        ({"where": MASK.T}, r"shape \(5, 2\), which fits the leading axes of no tensor"),
        ({"where": MASK * 0}, "keeps nothing"),
        ({"where": MASK * 2}, "other than 0 and 1"),
        ({"where": (MASK - 1) * 1e9}, "additive"),
        ({"where": {"*": MASK, "typo": MASK}}, "'typo' matches no tensor"),
        ({"where": {}}, "needs globs"),
    ],
)
def test_bad_baselines_and_masks(compare, options, message):
    with pytest.raises(ac.Error, match=message):
        compare(RIGHT, EXPECTED, **options)


@pytest.mark.exhaustive
def test_other_refusals(paths):
    one = EXPECTED["layers.0"]
    with pytest.raises(ac.ShapeError, match=r"where has shape \(5, 2\)"):
        ac.assert_close(one, one, where=MASK.T)
    with pytest.raises(ac.ShapeError, match=r"baseline has shape \(5, 64\)"):
        ac.assert_close(one, one, baseline=one[0])
    with pytest.raises(ac.ShapeError, match="first and the last axes"):
        ac.assert_close(np.eye(2), np.eye(2), where=[True, False])
    with pytest.raises(AssertionError, match="leaves out every pair"):
        ac.assert_close(one, one, where=MASK * 0, min_snr=10)
    with pytest.raises(ac.OptionError, match="allows no error"):
        ac.diff_all(RIGHT, EXPECTED, exact=True, baseline=BASELINE)
    with pytest.raises(ac.OptionError, match="a file of 4 tensors"):
        ac.diff_all(RIGHT, EXPECTED, where=paths[0])
