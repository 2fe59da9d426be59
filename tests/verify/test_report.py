"""The report's text and JSON forms, and merging the reports of blocks."""

import dataclasses
import itertools
import json
import math
import random
from xml.etree import ElementTree

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.tensors.report import DiffReport, format_share, merge_reports
from tests.verify.test_diff import means

DIFFERENT = DiffReport(
    shape=(20, 100),
    actual_dtype="float16",
    expected_dtype="float32",
    rtol=0.001,
    atol=1e-05,
    equal_nan=False,
    mismatches=1200,
    nan_mismatches=3,
    inf_mismatches=2,
    unequal=1500,
    max_abs=2.0,
    max_abs_index=(1, 7),
    max_abs_values=(6.0, 4.0),
    max_rel=math.inf,
    max_rel_index=(0, 2),
    max_rel_values=(0.5, 0.0),
    max_ulp=14336,
)


def test_text_gives_every_figure():
    assert str(DIFFERENT).splitlines() == [
        "Different: 1,200 of 2,000 elements mismatch (60%)",
        "  compared:   float16 with float32, shape (20, 100)",
        "  tolerance:  rtol=0.001, atol=1e-05",
        "  NaN:        in 3 of the mismatches",
        "  infinity:   in 2 of the mismatches",
        "  max abs:    2 at (1, 7): actual 6.0, expected 4.0",
        "  max rel:    inf at (0, 2): actual 0.5, expected 0.0",
        "  max ULP:    14,336",
    ]
    assert repr(DIFFERENT) == (
        "<DiffReport ok=False mismatches=1200 size=2000 max_abs=2 max_rel=inf max_ulp=14336>"
    )


def test_text_tells_close_from_same():
    close = dataclasses.replace(DIFFERENT, mismatches=0)
    assert close.ok
    assert str(close).startswith("Close: 1,500 of 2,000")
    assert str(dataclasses.replace(close, unequal=0)).startswith("Same")


def test_truth_of_a_report_is_refused():
    with pytest.raises(TypeError, match=r"report\.ok"):
        bool(DIFFERENT)


@pytest.mark.parametrize(
    ("part", "whole", "text"),
    [(0, 0, "0%"), (5, 5, "100%"), (1, 3, "33.3%"), (1, 10**9, "<0.01%"), (9999, 10**4, ">99.9%")],
)
def test_a_share_never_rounds_to_none_or_all(part, whole, text):
    assert format_share(part, whole) == text


def test_notebook_view_is_a_well_formed_table():
    table = ElementTree.fromstring(dataclasses.replace(DIFFERENT, shape=(10**9,))._repr_html_())
    assert table.findtext("thead/tr/th").endswith("(<0.01%)")
    rows = {row.findtext("th"): row.findtext("td") for row in table.find("tbody")}
    assert rows["max abs"] == "2 at (1, 7): actual 6.0, expected 4.0"


def test_dict_survives_strict_json():
    report = dataclasses.replace(DIFFERENT, max_abs=2**64 - 1, max_abs_values=(1 + 2j, -math.inf))
    fields = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    public = {field.name for field in dataclasses.fields(report) if field.name[0] != "_"}
    unused = {"null_mismatches", "left_out", "baseline_rmse", "baseline_max_abs", "error_ratio"}
    assert fields.keys() == {"ok", "size", "regions", "periods", *public} - unused
    assert fields["max_abs"] == 2**64 - 1
    assert fields["max_abs_values"] == [{"real": 1.0, "imag": 2.0}, "-inf"]
    assert float(fields["max_rel"]) == math.inf


@pytest.mark.parametrize("seed", range(20))
def test_blocks_merge_to_the_figures_of_the_whole(seed):
    generator = np.random.default_rng(seed)
    # Few values, so that maxima tie between blocks and some blocks have no finite pair.
    actual, expected = generator.choice([1.0, 2.0, 4.0, np.nan, np.inf], (2, 5, 6))
    parts = []
    for rows, columns in itertools.product([(0, 1), (1, 1), (1, 5)], [(0, 1), (1, 4), (4, 6)]):
        block = slice(*rows), slice(*columns)
        parts.append(((rows[0], columns[0]), ac.diff(actual[block].copy(), expected[block].copy())))
    random.Random(seed).shuffle(parts)

    merged = merge_reports((5, 6), iter(parts))

    finite = np.isfinite(actual) & np.isfinite(expected)
    with np.errstate(invalid="ignore"):
        error = np.where(finite, abs(actual - expected), -1)
        relative = np.where(finite, error / expected, -1)
    assert merged.mismatches == np.count_nonzero(actual != expected)
    assert merged.max_abs_index == np.unravel_index(error.argmax(), (5, 6))
    assert merged.max_rel_index == np.unravel_index(relative.argmax(), (5, 6))
    assert merged == ac.diff(actual, expected)
    assert merged.to_dict() == ac.diff(actual, expected).to_dict()


def test_a_block_with_no_finite_pair_does_not_hide_an_error_of_zero():
    parts = [((0,), ac.diff([np.nan], [1.0])), ((1,), ac.diff([1.0], [1.0]))]
    assert merge_reports((2,), parts).max_abs_index == (1,)


def test_integer_maxima_merge_without_rounding():
    smaller, larger = (dataclasses.replace(DIFFERENT, max_abs=2**63 + n) for n in (0, 1))
    merged = merge_reports((40, 100), [((0, 0), smaller), ((20, 0), larger)])
    assert (merged.max_abs, merged.max_abs_index) == (2**63 + 1, (21, 7))


@pytest.mark.parametrize("parts", [[], [((0, 0), DIFFERENT)]])
def test_blocks_must_cover_the_shape(parts):
    with pytest.raises(ac.ShapeError, match=r"\(40, 100\)"):
        merge_reports((40, 100), parts)


@pytest.mark.parametrize("scales", [(1e300, 1e-300), (1e-310, 0), (1e154, 1e130), (0, 1e-200)])
def test_blocks_of_any_size_merge_without_overflow(scales):
    expected = np.outer(scales, [1, -2, 3])
    actual = expected * [1.5, 1, 0.75]
    merged = merge_reports((2, 3), [((n, 0), ac.diff(actual[[n]], expected[[n]])) for n in (1, 0)])
    for name, value in means(actual.ravel(), expected.ravel()).items():
        assert getattr(merged, name) == value, name


def test_text_says_where():
    expected = np.ones((8, 64), "float32")
    actual = expected.copy()
    actual[:, 60:] += np.float32([1, 1, 2, 1])
    details = ac.diff(actual, expected).details()
    assert details["worst"] == "at (0, 62): actual 3.0, expected 1.0"
    assert details["first"].startswith("(0, 60), (0, 61), (0, 62), (0, 63), (1, 60), ")
    assert details["first"].endswith("(2, 61), ...")
    assert details["range"] == "axis 0: all 8; axis 1: 60 to 63 of 64"


def test_text_warns_of_a_tolerance_that_hides_the_values_and_hints_at_a_cast():
    assert (
        "lower the tolerance" in ac.diff(np.float32([1e-10]), np.float32([0])).details()["warning"]
    )
    exact = np.float32([0.3])
    assert "max_ulp=0" in ac.diff(exact.astype("float8_e4m3fn"), exact).details()["hint"]
    assert not {"warning", "hint"} & ac.diff(exact.astype("float16") * 2, exact).details().keys()
