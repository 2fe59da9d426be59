"""The page of `akg-compare diff --html` and of a notebook, in a real browser."""

import base64
import dataclasses
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.models.page import render_page

MARKUP = "\"'></script><!--<script><img src=x onerror=\"document.title='run'\">{{ 7*7 }}&amp;"
ERRORS = {"layer.2": 10.0, "layer.10": 2.0, "layer.1": 0.0, "layer.3": 1e-9, MARKUP: 0.5}
PIXELS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const bytes = Array.from(data, (byte) => String.fromCharCode(byte)).join("");
    return [canvas.height, canvas.width, btoa(bytes)];
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page in diff.html, which must log nothing and fetch nothing."""
    pages, problems, requests = [], [], []
    html = tmp_path / "diff.html"

    def open_page(text=None, **settings):
        if text is not None:
            html.write_text(text, "utf-8")
        pages.append(page := browser.new_page(**settings))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(html.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []
    assert set(requests) == {html.as_uri()}


@pytest.fixture
def open_diff(show, tmp_path):
    def open_page(actual, expected, status=1, unread=None):
        paths = tmp_path / "<b>a.safetensors", tmp_path / "model.safetensors"
        save_file(actual, paths[0])
        save_file(expected, paths[1])
        if unread:
            (tmp_path / unread).write_bytes(b"weights")
            paths = tmp_path, paths[1]
        assert main(["diff", *map(str, paths), "--html", str(tmp_path / "diff.html")]) == status
        return show()

    return open_page


def layers():
    expected = {name: np.ones(2) for name in ERRORS} | {"layer.10": np.zeros(2)}
    actual = {name: expected[name] + error for name, error in ERRORS.items()}
    return actual | {"head": np.ones(2)}, expected


def names(page):
    return page.locator("tbody tr:visible td:first-child").all_text_contents()


def sort_by(page, title):
    page.get_by_role("button", name=title).first.click()
    return names(page)


def terms(part):
    return dict(zip(*(part.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))


def folded(page):
    texts = (page.locator(f"footer {tag}").all_text_contents() for tag in ("summary", "pre"))
    return dict(zip(*texts, strict=True))


def pixels(canvas):
    *shape, content = canvas.evaluate(PIXELS)
    return np.frombuffer(base64.b64decode(content), "uint8").reshape(*shape, 4)


def point_at(page, part, across, down):
    box = part.bounding_box()
    part.hover(position={"x": across * box["width"], "y": down * box["height"]})
    return page.inner_text("#tip")


def middle_of_bar(position):
    """Where there are few bars, each has 56 pixels."""
    return 56 * position + 28


def test_opens_with_the_verdict_and_the_worst_first_and_sorts_by_value(open_diff):
    page = open_diff(*layers())
    assert page.inner_text("h1") == (
        "DIFFERENT: 6 tensors: 3 different, 1 only in actual, 1 close, 1 same"
    )
    assert "<b>a.safetensors" in page.title()
    assert names(page) == ["layer.2", "layer.10", MARKUP, "head", "layer.3", "layer.1"]
    cells = page.locator("tbody tr").first.locator("td").all_inner_texts()
    row = dict(zip(page.locator("th").all_inner_texts(), cells, strict=True))
    shown = [row[title] for title in ("mismatches", "share", "max abs", "SNR dB", "RMSE")]
    assert shown == ["2", "100%", "10", "-20.00", "10"]
    details = terms(page.locator("#detail"))
    assert details["worst"] == "at (0,): actual 11.0, expected 1.0"
    assert details["first"].splitlines()[1] == "at (1,): actual 11.0, expected 1.0"

    page.check("#more input")
    by_error = sorted(ERRORS, key=ERRORS.get)
    assert sort_by(page, "max abs") == [*reversed(by_error), "head"]
    assert sort_by(page, "max abs") == [*by_error, "head"]
    assert sort_by(page, "max rel")[:2] == ["layer.10", "layer.2"]  # infinity, then 10
    assert sort_by(page, "SNR") == ["layer.10", "layer.2", MARKUP, "layer.3", "layer.1", "head"]
    assert sort_by(page, "tensor")[1:5] == ["layer.1", "layer.2", "layer.3", "layer.10"]


def test_errors_of_64_bit_integers_stay_exact(show):
    errors = {"a": 2**63 - 2, "b": 2**63 - 1, "c": 2**63 - 3}
    actual = {name: np.int64([error]) for name, error in errors.items()}
    result = ac.diff_all(actual, dict.fromkeys(errors, np.int64([0])))
    page = show(render_page(dataclasses.replace(result, revisits={})))
    assert sort_by(page, "max abs") == ["b", "a", "c"]
    assert sort_by(page, "max abs") == ["c", "a", "b"]
    assert f"{2**63 - 3:,}" in page.locator("tbody tr").first.inner_text()


def test_the_chart_has_a_mark_for_each_tensor_in_order(show):
    errors = {"z": 0.0, "y": 1e-15, "x": 1e-2, "w": 0.1, "v": np.nan}
    expected = dict.fromkeys([*errors, "gone"], np.ones(2))
    result = ac.diff_all({name: 1 + np.full(2, error) for name, error in errors.items()}, expected)
    page = show(render_page(result))
    chart = page.locator(".chart").bounding_box()
    ticks = {
        n.inner_text(): n.bounding_box()["y"] - chart["y"] for n in page.locator(".tick").all()
    }
    on_axis = {float(label[:-3]): y for label, y in ticks.items() if label.endswith(" dB")}
    axis = np.polynomial.Polynomial.fit(list(on_axis), list(on_axis.values()), 1)
    is_solid = pixels(page.locator(".chart canvas"))[..., 3] == 255
    marks = [np.flatnonzero(is_solid[:, middle_of_bar(n)]).mean() for n in range(6)]
    lanes = ticks["NaN, inf, null"], ticks["no figures"]
    assert marks == pytest.approx([ticks["equal"], *axis(np.array([299.1, 40, 20])), *lanes], abs=2)

    assert page.inner_text(".divergence span") == f"first divergence: {result.first_divergence}"
    x = page.locator(".divergence").bounding_box()["x"] - chart["x"]
    assert x == pytest.approx(middle_of_bar([*expected].index(result.first_divergence)), abs=2)


def test_a_bar_leads_to_its_row_even_when_filtered_out(show):
    page = show(render_page(ac.diff_all(*layers(), min_snr=30)))
    page.get_by_label("Filter by name").fill("LAYER.1")
    assert names(page) == ["layer.10", "layer.1"]
    page.click(".chart", position={"x": middle_of_bar(4), "y": 100})
    assert page.locator("tr[aria-selected=true]:visible td").first.inner_text() == MARKUP
    assert re.search(r"SNR 6\.0\d* dB", page.inner_text("#detail li"))
    details = terms(page.locator("#detail"))
    assert details["max abs"] == "0.5 at (0,): actual 1.5, expected 1.0"
    assert details["required"] == "SNR \u2265 30 dB"
    page.locator("#scroller").press("ArrowDown")
    assert page.inner_text("#detail h3") == "head"


def test_one_wrong_element_shows_in_the_heat_map(show):
    expected = np.ones((200, 1000))
    actual = expected + 1e-9
    actual[130, 803], actual[0, 9] = 4, np.nan
    page = show(render_page(ac.diff_all({"w": actual}, {"w": expected})))
    assert page.inner_text(".folding").endswith("A cell is 4 \u00d7 8.")
    cells = pixels(page.locator(".map canvas"))
    assert np.argwhere((cells != cells[-1, -1]).any(axis=2)).tolist() == [[0, 1], [32, 100]]
    assert point_at(page, page.locator(".map"), 100.5 / 125, 32.5 / 50).splitlines() == [
        *("axis 0: 128 to 131", "axis 1: 800 to 807"),
        *("worst: error 3 to 4", "mismatches: 1"),
    ]
    page.emulate_media(color_scheme="dark")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert pixels(page.locator(".map canvas"))[-1, -1, :3].max() < 128 < cells[-1, -1, :3].min()
    bins = page.locator(".histogram")
    assert point_at(page, bins, 0.995, 0.5) == "error 2.00 to 4.00\npairs: 1\nmismatches: 1"
    assert point_at(page, bins, 0.005, 0.5).endswith("pairs: 199,998\nmismatches: 0")


def test_the_page_says_how_axes_were_folded(show):
    expected = np.zeros((4, 6, 5, 5))
    actual = expected.copy()
    actual[2, 3, 1, 4] = 1
    page = show(render_page(ac.diff_all({"conv": actual}, {"conv": expected})))
    assert "Down: axes 0, 1 flattened. Across: axes 2, 3 flattened." in page.inner_text(".folding")
    whole, *alone = page.locator(".map").all()
    assert point_at(page, whole, 9.5 / 25, 15.5 / 24).startswith(
        "axes 0, 1: (2, 3)\naxes 2, 3: (1, 4)"
    )
    ring, box = page.locator(".ring").bounding_box(), whole.bounding_box()
    assert ring["x"] + ring["width"] / 2 == pytest.approx(box["x"] + box["width"] * 9.5 / 25, abs=2)
    assert re.fullmatch(r"axis 1: 3\n.*\nmismatches: 1", point_at(page, alone[1], 3.5 / 6, 0.5))


def test_says_why_there_is_no_picture(show, tmp_path):
    actual, path = {"w": np.ones(2)}, tmp_path / "model.safetensors"
    save_file({"w": np.zeros(2)}, path)
    result = ac.diff_all(actual, path)
    actual["w"][0] = 0
    assert "have changed since" in show(render_page(result)).inner_text(".absent")
    path.unlink()
    assert "model.safetensors" in show(render_page(result)).inner_text(".absent")


def test_names_stay_text_on_the_page_and_in_a_notebook(show):
    name = f"{MARKUP}\u202e\x00\n\ud800\u2028 é"
    spelled = MARKUP + r"\u202e\x00\n\ud800\u2028 é"
    result = ac.diff_all({name: np.ones(2), "text": "<b>"}, {name: np.zeros(2), "text": "<img>"})
    page, notebook = show(render_page(result)), show(result._repr_html_())
    for part in (page, notebook.frames[1]):
        assert names(part) == ["text", spelled]
        assert part.text_content(".divergence") == f"first divergence: {spelled}"
        assert part.inner_text("#detail li") == "'<b>', expected '<img>'"
        part.click("tbody tr:last-child td")
        assert part.locator("h3").all_text_contents() == [spelled, spelled]
        assert part.locator("img, b").count() == 0
    assert notebook.locator("img, b, script").count() == 0


def test_files_that_were_not_read_are_named_as_text(open_diff):
    page = open_diff({"w": np.ones(2)}, {"w": np.ones(2)}, unread="checkpoint-<img>\n.pt")
    assert page.inner_text("h1") == "INCOMPLETE: 1 tensor: 1 same"
    notes = terms(page.locator("header"))
    assert notes["Not read (compare separately, or --exclude)"] == "<b>a.safetensors (actual)"
    assert folded(page) == {
        "Read": "model.safetensors",
        "Skipped": "checkpoint-<img>\\n.pt (actual)",
    }
    assert page.locator("img, b").count() == 0


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({"w": np.ones(0)}, {"w": np.ones(0)}),
        ({"w": np.array([np.nan, 1.7e308, 5e-324])}, {"w": np.array([1, -1.7e308, 0])}),
        ({"w": np.array([np.nan, 1])}, {"w": np.ones(2)}),
        ({"a": np.ones(2)}, {"b": np.ones(2)}),
    ],
    ids=["empty", "overflow", "only a NaN", "no common name"],
)
def test_nothing_to_scale_by(show, actual, expected):
    page = show(render_page(ac.diff_all(actual, expected)))
    assert sort_by(page, "shape") == list(actual | expected)
    assert page.locator(".absent").count() == 0
    assert not re.search("undefined|Infinity", page.inner_text("main"))


def test_many_rows_are_drawn_only_where_they_are_seen(show):
    result = ac.diff_all({"t": np.array([1.0, 3.0])}, {"t": np.ones(2)})
    rows = [dataclasses.replace(result.rows[0], name=f"t.{n}") for n in range(20_000)]
    html = render_page(dataclasses.replace(result, rows=rows, revisits={}))
    assert len(html) < 300 * len(rows)
    page = show(html)
    assert page.locator("*").count() < 1000
    page.evaluate("document.querySelector('#scroller').scrollTop = 1e9")
    page.get_by_text("t.19999").click()
    assert terms(page.locator("#detail"))["worst"] == "at (1,): actual 3.0, expected 1.0"
    page.get_by_label("Filter by name").fill("t.1234")
    assert names(page) == ["t.1234", *(f"t.1234{n}" for n in range(10))]
    assert page.inner_text("#count") == "11 of 20,000"


def test_results_in_a_notebook_keep_to_themselves(show):
    results = ac.diff_all(*layers()), ac.diff_all({"w": np.ones(2)}, {"w": np.ones(2)})
    page = show(
        "<style>h1, td { display: none }</style>" + "".join(n._repr_html_() for n in results)
    )
    first, second = page.frames[1:]
    first.get_by_label("Filter by name").fill("layer.3")
    assert (names(first), names(second)) == (["layer.3"], ["w"])
    assert [n.inner_text("h1:visible") for n in (first, second)] == [n.summary() for n in results]
    assert page.inner_text("body").strip() == ""


@pytest.mark.parametrize("viewer", ["no scripts", "no frames"])
def test_a_plain_viewer_shows_the_verdict_and_the_worst_rows(show, viewer):
    result = ac.diff_all(*layers())
    html = result._repr_html_()
    if viewer == "no frames":
        part = show(re.sub(r"(?s)<(iframe|style)\b.*?</\1>", "", html))
    else:
        part = show(html, java_script_enabled=False).frames[1]
    assert result.summary() in part.inner_text("body")
    assert names(part) == [row.name for row in result.sorted("worst")]


def rounded(**steps):
    """Weights, and copies that are rounded to so many steps for each unit."""
    weight = np.random.default_rng(0).standard_normal((256, 512))
    actual = {name: np.round(weight * count) / count for name, count in steps.items()}
    return actual, dict.fromkeys(steps, weight)


def is_red(cells):
    return cells[..., 0] > cells[..., 2]


@pytest.mark.parametrize("gate", [{"min_snr": 30}, {"min_cosine": 0.9995}], ids=str)
def test_under_a_gate_only_what_misses_it_is_red(show, gate):
    page = show(render_page(ac.diff_all(*rounded(coarse=3, fine=30), **gate)))
    coarse, fine = page.locator("figure").all()
    assert is_red(pixels(coarse.locator("canvas"))).all()
    cells = pixels(fine.locator("canvas"))
    assert not is_red(cells).any()
    assert set(fine.locator(".bin .fails").evaluate_all("n => n.map(e => e.offsetHeight)")) == {0}
    _, counts = np.unique(cells.view("uint32"), return_counts=True)
    assert counts.max() < counts.sum() / 2
    low, high = map(float, re.findall(r"0\.\d+", fine.locator(".legend").inner_text()))
    assert 0.012 < low < 1 / 60 <= high < 0.0175
    assert terms(page.locator("header"))["Lowest SNR"].endswith(" dB, in coarse")
    page.click("tbody tr:last-child td")
    assert not re.search("tolerance|mismatches|rtol", page.inner_text("main"))


@pytest.mark.parametrize(
    ("options", "red"),
    [
        ({"min_snr": 20}, 0),
        ({"min_snr": 20, "atol": 0.1}, 1),
        ({"max_mismatch_share": 0.01, "atol": 0.1}, 0),
        ({"max_mismatch_share": 0, "atol": 0.1}, 1),
    ],
    ids=str,
)
def test_a_pair_is_red_if_the_tolerance_fails_its_tensor(show, options, red):
    actual, expected = rounded(w=30)
    actual["w"][5, 5] += 1
    page = show(render_page(ac.diff_all(actual, expected, **options)))
    assert is_red(pixels(page.locator(".map canvas"))).sum() == red


def test_each_chart_draws_each_row_s_own_gate(show):
    own = {"b": {"min_snr": 10}, "c": {"min_snr": None, "min_cosine": 0.999}}
    result = ac.diff_all(*rounded(a=3, b=3, c=3), min_snr=30, tolerances=own)
    page = show(render_page(dataclasses.replace(result, revisits={})))
    wanted = [["30 dB", "10 dB", None], [None, None, "0.999"]]
    for chart, bounds in zip(page.locator(".chart").all(), wanted, strict=True):
        top = chart.bounding_box()["y"]
        ticks = {n.inner_text(): n.bounding_box()["y"] - top for n in chart.locator(".tick").all()}
        drawn = pixels(chart.locator("canvas"))
        is_ink = (drawn[..., :3].max(axis=2) < 90) & (drawn[..., 3] > 200)
        for position, bound in enumerate(bounds):
            # At the edge of its slot, clear of the bar and of the frame of the chosen one.
            lines = np.flatnonzero(is_ink[:, 56 * position + 1])
            assert (lines.mean() if lines.size else None) == pytest.approx(ticks.get(bound), abs=2)
        labels = chart.locator(".bound").all_inner_texts()
        assert labels == [f"\u2265 {each}" for each in bounds if each]


@pytest.mark.parametrize("width", [1400, 800])
def test_no_column_is_cut_off(show, width):
    name = "model.language_model.layers.10.self_attn.q_proj.weight"
    result = dataclasses.replace(ac.diff_all(*rounded(**{name: 3})), revisits={})
    page = show(render_page(result), viewport={"width": width, "height": 900})
    overflows = "parts => parts.some(n => n.scrollWidth > n.clientWidth)"
    assert not page.locator("html, #scroller, th, td").evaluate_all(overflows)
    assert {"tensor", "status", "SNR dB"} <= {*page.locator("th:visible").all_inner_texts()}
    page.check("#more input")
    assert page.locator("th:visible").count() == 14


def test_the_verdict_comes_first_and_each_has_its_look(show):
    same = ac.diff_all({"w": np.ones(2)}, {"w": np.ones(2)})
    gaps = dataclasses.replace(
        same,
        uncompared={MARKUP: "object"},
        passed_over={f"constant.{n}": "constant" for n in range(40)},
        settings={"act": ("relu", "gelu")},
        share_compared=0.25,
    )
    results = same, dataclasses.replace(gaps, is_exact=True), gaps
    pages = [show(render_page(each)) for each in results]
    assert len({n.locator("h1").evaluate("n => getComputedStyle(n).color") for n in pages}) == 3
    page = pages[-1]
    shown = page.inner_text("header")
    assert all(n in shown for n in ("INCOMPLETE", "25%", MARKUP, "act is 'relu', expected 'gelu'"))
    assert "constant.0" not in page.inner_text("body")
    assert len(folded(page)["Skipped entries (40)"].splitlines()) == 40
    assert page.locator("img").count() == 0


@pytest.mark.exhaustive
def test_says_why_a_frame_beside_an_array_has_no_picture():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [3, 4]})
    result = ac.diff_all({"t": frame}, {"t": np.zeros((2, 2))})
    assert "give both sides as frames" in render_page(result)


def test_the_page_of_check_filters_and_keeps_names_as_text(show, tmp_path):
    arrays = {f"layer.{n}": np.float32([n, 1]) for n in range(3)}
    save_file(arrays | {MARKUP: np.float32([1, np.nan])}, path := tmp_path / "<b>a.safetensors")
    assert main(["check", str(path), "--html", str(tmp_path / "diff.html")]) == 1
    page = show()
    names = page.locator("#scroller tbody td:first-child")
    assert names.all_text_contents() == [MARKUP, "layer.2", "layer.0", "layer.1"]
    assert page.title() == f"Check of {path}"
    assert "nan at (1,)" in page.inner_text("#detail")
    page.fill("#filter", "layer.1")
    assert names.all_text_contents() == ["layer.1"]
    plain = show(java_script_enabled=False)
    assert plain.locator("#plain td").first.text_content() == MARKUP
