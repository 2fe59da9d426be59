"""The shape of an error, against NumPy on planted tiles, rows, periods and ragged edges."""

import json
import pickle

import numpy as np
import pytest
from numpy import s_
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.verify.models import comparison, streaming
from akg_compare.verify.tensors import profiles
from tests.backends import Cuda

SHAPE = 200, 330
TILES = s_[16:32, 32:48], s_[128:144, 256:272]


def planted(*places, shape=SHAPE, share=1.0):
    random = np.random.default_rng(0)
    expected = random.uniform(1, 2, shape).astype("float32")
    wrong = np.zeros(shape, bool)
    for place in places:
        wrong[place] = True
    return expected + (wrong & (random.random(shape) < share)), expected


def boxes(*places, shape=SHAPE):
    """Each place as ranges."""
    found = []
    for place in places:
        mask = np.zeros(shape, bool)
        mask[place] = True
        found.append(tuple((int(n.min()), int(n.max())) for n in np.nonzero(mask)))
    return tuple(sorted(found))


def check(report, fails):
    """The boxes are tight, and hold each mismatch once. A period is that of the projection."""
    assert len(report.regions) <= 16
    held = np.zeros(fails.shape, int)
    for box in report.regions:
        place = tuple(slice(low, high + 1) for low, high in box)
        held[place] += 1
        ends = [(n.min(), n.max() + 1) for n in np.nonzero(fails[place])]
        assert ends == [(0, n) for n in fails[place].shape]
    assert (held[fails] == 1).all()
    for axis, start, last, step, width in report.periods:
        wanted = [n for n in range(start, last + 1) if (n - start) % step < width]
        assert np.unique(np.nonzero(fails)[axis]).tolist() == wanted
    return report


def diffed(actual, expected):
    return check(ac.diff(actual, expected), actual != expected)


@pytest.mark.parametrize(
    "places",
    [
        TILES,
        (s_[3:5, 7:9], s_[90:92, 200:202]),
        (s_[16:32, 32:48], s_[16:32, 50:66]),
        (s_[0:16, 0:16], s_[16:32, 16:32], s_[32:48, 32:48]),
        (s_[0:8, 0:8], s_[0:8, 100:108], s_[50:58, 40:48], s_[70:78, 100:108], s_[199, 329]),
        (s_[7], s_[150]),
        (s_[:, 3], s_[:, 50], s_[:, 329]),
        (s_[:192, 320:], s_[192:]),
        (s_[:199, 329], s_[199]),
    ],
)
def test_planted_boxes_are_found(places):
    report = diffed(*planted(*places))
    assert (report.regions, report.periods) == (boxes(*places), ())


@pytest.mark.parametrize(("places", "share"), [(TILES, 0.5), ((s_[:192, 320:], s_[192:]), 0.95)])
def test_boxes_in_which_some_pairs_pass(places, share):
    assert diffed(*planted(*places, share=share)).regions == boxes(*places)


@pytest.mark.parametrize(
    ("shape", "place", "words"),
    [
        (SHAPE, s_[:, 63::64], "every 64th column, from 63"),
        (SHAPE, s_[1::2], "every 2nd row, from 1"),
        (SHAPE, s_[5:100:3, 8:], "every 3rd row, from 5 to 98"),
        (SHAPE, s_[7::8, ::11], "every 8th row, from 7 and every 11th column, from 0"),
        (SHAPE, s_[:, np.arange(330) % 32 >= 28], "4 columns in every 32, from 28"),
        ((512,), s_[63::64], "every 64th element, from 63"),
        ((5000,), s_[63::64], "every 64th element, from 63"),
        ((3, 40, 7), s_[:, 2::4], "every 4th index of axis 1, from 2"),
    ],
)
def test_a_period_is_named(shape, place, words):
    assert diffed(*planted(place, shape=shape)).details()["period"] == words


def test_a_period_in_which_some_pairs_pass_and_one_that_is_broken():
    assert diffed(*planted(s_[:, 3::8], share=0.3)).periods == ((1, 3, 323, 8, 1),)
    assert diffed(*planted(s_[:, 3::8], s_[150, 100])).periods == ()


@pytest.mark.parametrize("reads", [False, True])
def test_noise_is_one_box(reads, monkeypatch):
    if reads:
        monkeypatch.setattr("akg_compare.verify.tensors.regions.is_shapeless", lambda n, *_: n < 4)
    random = np.random.default_rng(1)
    for shape in [(16, 16), (5, 9), SHAPE, (3000,)] * 25:
        expected = np.ones(shape, "float32")
        fails = random.random(shape) < 10 ** random.uniform(-4, 0)
        report = diffed(expected + fails, expected)
        assert (report.regions, report.periods) == (
            (report.mismatch_ranges,) * int(fails.any()),
            (),
        )


def test_any_boxes_are_held(monkeypatch):
    monkeypatch.setattr(profiles, "ON_HOST", 9000)
    random = np.random.default_rng(2)
    for count in range(1, 40):
        starts, sizes = random.integers(0, 200, (count, 2)), random.integers(1, 25, (count, 2))
        places = [s_[a : a + n, b : b + m] for (a, b), (n, m) in zip(starts, sizes, strict=True)]
        diffed(*planted(*places, share=random.choice([1, 0.6])))


def test_a_long_axis_is_counted_in_bins(monkeypatch):
    monkeypatch.setattr(profiles, "LONG", 4096)
    monkeypatch.setattr(profiles, "ON_HOST", 30_000)
    shape, places = (100_000,), (s_[1001:1040], s_[70_003:80_001])
    assert diffed(*planted(*places, shape=shape)).regions == boxes(*places, shape=shape)
    assert diffed(*planted(s_[63::64], shape=shape)).periods == ((0, 63, 99_967, 64, 1),)
    assert diffed(*planted(s_[63::64], 50_000, shape=shape)).periods == ()


def test_the_message_the_json_the_page_and_a_pickle():
    actual, expected = planted(*TILES)
    words = "256 in [16:32, 32:48], 256 in [128:144, 256:272]"
    with pytest.raises(AssertionError) as error:
        ac.assert_close(actual, expected)
    result = error.value.result
    for text in str(error.value), str(result), result._repr_html_():
        assert words in text
    (row,) = json.loads(json.dumps(pickle.loads(pickle.dumps(result)).to_dict()))["tensors"]
    assert row["regions"] == [[[16, 31], [32, 47]], [[128, 143], [256, 271]]]
    period = {"axis": 0, "start": 1, "last": 199, "step": 2, "width": 1}
    assert ac.diff(*planted(s_[1::2])).to_dict()["periods"] == [period]


def test_a_tensor_that_passes_is_not_read_for_boxes(monkeypatch):
    monkeypatch.setattr(profiles, "_Search", None)
    actual, expected = planted(*TILES)
    assert ac.diff(expected, expected).regions == ()
    assert ac.diff_all({"w": actual}, {"w": expected}, min_snr=10).ok
    assert ac.diff_all({"w": actual}, {"w": expected}, max_mismatch_share=0.1).ok


def test_only_the_worst_of_many_small_tensors_are_searched(monkeypatch):
    monkeypatch.setattr(comparison, "_SEARCHED", 1)
    large, small = planted(*TILES), planted(*TILES, shape=(150, 280))
    worse = 2 * small[0] - small[1], small[1]
    result = ac.diff_all(*map(list, zip(small, worse, large, strict=True)))
    assert [len(row.report.regions) for row in result.rows] == [1, 2, 2]


def weights(shape=(512, 256)):
    return np.random.default_rng(3).standard_t(5, shape).astype("float32")


def rounded(values, top=127, group=None):
    groups = values.reshape(-1, group or values.shape[-1])
    scale = abs(groups).max(axis=1, keepdims=True) / top
    return (np.round(groups / scale) * scale).reshape(values.shape)


def check_slice(report, actual, expected, at):
    place = tuple(slice(None) if n is None else n for n in at)
    error, signal = (actual.astype(float) - expected) ** 2, expected.astype(float) ** 2
    snr = 10 * np.log10(signal[place].sum() / error[place].sum())
    assert report.worst_slice.at == at
    assert report.worst_slice[1:] == pytest.approx(
        (snr, error[place].sum() / error.sum()), abs=1e-9
    )


@pytest.mark.parametrize(
    ("shape", "at", "factor"),
    [
        ((512, 256), (17, None), 0),
        ((512, 256), (None, 200), 0),
        ((512, 256), (511, None), 1.3),
        pytest.param((4, 64, 96), (None, None, 5), 0, marks=pytest.mark.exhaustive),
        pytest.param((4, 64, 96), (2, 9, None), 0, marks=pytest.mark.exhaustive),
        pytest.param((4, 64, 9, 9), (None, 33, None, None), -1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_wrong_slice_stands_out_of_rounding(shape, at, factor):
    actual = rounded(expected := weights(shape))
    actual[tuple(slice(None) if n is None else n for n in at)] *= factor
    check_slice(ac.diff(actual, expected), actual, expected, at)


@pytest.mark.parametrize(("top", "group"), [(127, None), (127, 512 * 256), (7, None), (7, 32)])
def test_nothing_stands_out_of_ordinary_quantisation(top, group):
    expected = weights()
    uneven, one_wrong = expected.copy(), rounded(expected, top, group)
    uneven[40] *= 50
    one_wrong[3, 4] = 100
    for pair in (rounded(expected, top, group), expected), (rounded(uneven, top, group), uneven):
        assert ac.diff(*pair).worst_slice is None
    assert ac.diff(one_wrong, expected).worst_slice is None


def test_files_are_read_in_blocks_and_a_dead_row_is_named_under_a_gate(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1 << 17)
    source = dict.fromkeys(("row", "column", "right"), weights())
    copy = {name: rounded(each) for name, each in source.items()}
    copy["row"][300], copy["column"][:, 9] = 0, 0
    copy["tiles"], source["tiles"] = planted(s_[90:110, :5], s_[150:160, 300:])
    paths = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for tensors, path in zip((copy, source), paths, strict=True):
        save_file(tensors, path)
    result = ac.diff_all(*paths, min_snr=20)
    reports = {row.name: row.report for row in result.rows}
    assert result.ok
    check_slice(reports["row"], copy["row"], source["row"], (300, None))
    check_slice(reports["column"], copy["column"], source["column"], (None, 9))
    (warning,) = result.warnings
    assert "row 300 of row (0.0 dB)" in warning
    assert "column 9 of column (0.0 dB)" in warning
    assert "right" not in warning
    assert warning in str(result)
    (row,) = ac.diff_all(*paths, include="tiles").rows
    assert row.report.regions == boxes(s_[90:110, :5], s_[150:160, 300:])
    with pytest.warns(UserWarning, match="row 300"):
        ac.assert_close(*paths, min_snr=20)


@pytest.mark.exhaustive
def test_a_mask_and_a_baseline():
    actual, expected = planted(*TILES, s_[60:70])
    kept = np.arange(200) // 10 != 6
    assert ac.diff(actual, expected, where=kept).regions == boxes(*TILES)
    options = {"baseline": expected * 1.001, "where": kept}
    assert ac.diff(actual * 1.001, expected, **options).regions == boxes(*TILES)
    with pytest.raises(AssertionError, match=r"256 in \[16:32, 32:48\], 256 in \[128"):
        ac.assert_close(actual * 1.001, expected, **options)
    actual = rounded(expected := weights())
    actual[[5, 17]] = 0
    assert ac.diff(actual, expected, where=np.arange(512) != 5).worst_slice.at == (17, None)


@pytest.mark.exhaustive
def test_dask_nulls_and_many_axes():
    import dask.array as da

    actual, expected = planted(*TILES)
    assert ac.diff(da.from_array(actual, (25, 40)), expected).regions == boxes(*TILES)
    assert ac.diff(np.ma.masked_where(actual != expected, actual), expected).regions == boxes(
        *TILES
    )
    assert ac.diff(actual.T, expected.T).regions == tuple(box[::-1] for box in boxes(*TILES))
    shape, places = (3, 1, 20, 4, 30), (s_[0, :, 2:6, :, :8], s_[2, :, 10:, 1:3, 20:])
    assert diffed(*planted(*places, shape=shape)).regions == boxes(*places, shape=shape)
    actual = rounded(expected := weights())
    actual[300] = 0
    check_slice(ac.diff(da.from_array(actual, 100), expected), actual, expected, (300, None))


@pytest.mark.exhaustive
def test_on_cuda(monkeypatch):
    monkeypatch.setattr(profiles, "ON_GPU", 1000)
    cuda, shape, places = Cuda(), (40, 50), (s_[2:6, 3:9], s_[30:38, 40:])
    actual, expected = planted(*places, shape=shape)
    for pair in cuda.put(actual, expected), (*cuda.put(actual), expected):
        assert ac.diff(*pair).regions == boxes(*places, shape=shape)
    actual = rounded(expected := weights(shape))
    actual[:, 7] = 0
    check_slice(ac.diff(*cuda.put(actual, expected)), actual, expected, (None, 7))
    monkeypatch.setattr(profiles, "LONG", 4096)
    pair = cuda.put(*planted(s_[63::64], shape=(5000,)))
    assert ac.diff(*pair).periods == ((0, 63, 4991, 64, 1),)
