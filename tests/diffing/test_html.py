"""The page of `akg-compare diff --html`, in a real browser."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from akg_compare.cli import main

MARKUP = "\"'></script><img src=x onerror=\"document.title='run'\">{{ 7*7 }}&amp;"
ERRORS = {"layer.2": 10.0, "layer.10": 2.0, "layer.1": 0.0, "layer.3": 1e-9, MARKUP: 0.5}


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
def open_diff(browser, tmp_path):
    page = browser.new_page()
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    html = tmp_path / "diff.html"

    def open_page(actual, expected, status=1, unread=None):
        paths = tmp_path / "<b>a.safetensors", tmp_path / "model.safetensors"
        save_file(actual, paths[0])
        save_file(expected, paths[1])
        if unread:
            (tmp_path / unread).write_bytes(b"weights")
            paths = tmp_path, paths[1]
        assert main(["diff", *map(str, paths), "--html", str(html)]) == status
        page.goto(html.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []
    assert requests == [html.as_uri()]


@pytest.fixture
def page(open_diff):
    expected = {name: np.ones(2) for name in ERRORS} | {"layer.10": np.zeros(2)}
    actual = {name: expected[name] + error for name, error in ERRORS.items()}
    return open_diff(actual | {"head": np.ones(2)}, expected)


def names(page):
    return page.locator("tbody tr:visible td:first-child").all_text_contents()


def sort_by(page, title):
    page.get_by_role("button", name=title).first.click()
    return names(page)


def test_opens_with_the_verdict_and_the_worst_first(page):
    assert page.inner_text("h1") == (
        "DIFFERENT: 6 tensors: 3 different, 1 only in actual, 1 close, 1 same"
    )
    assert names(page) == ["layer.2", "layer.10", MARKUP, "head", "layer.3", "layer.1"]
    cells = page.locator("tbody tr").first.locator("td").all_inner_texts()
    row = dict(zip(page.locator("th").all_inner_texts(), cells, strict=True))
    assert (row["mismatches"], row["share"], row["max abs"]) == ("2", "100%", "10")


def test_columns_sort_by_value_with_empty_cells_last(page):
    by_error = sorted(ERRORS, key=ERRORS.get)
    assert sort_by(page, "max abs") == [*reversed(by_error), "head"]
    assert sort_by(page, "max abs") == [*by_error, "head"]
    assert sort_by(page, "max rel")[:2] == ["layer.10", "layer.2"]  # infinity, then 10
    assert sort_by(page, "tensor")[2:] == ["layer.1", "layer.2", "layer.3", "layer.10"]


def test_bars_stand_on_the_log_axis(page):
    def top(locator):
        return locator.bounding_box()["y"]

    ticks = {float(tick.inner_text()): top(tick) for tick in page.locator(".tick").all()}
    axis = np.polynomial.Polynomial.fit(np.log10(list(ticks)), list(ticks.values()), 1)
    assert page.locator(".bar").count() == len(ERRORS)
    for name in ("layer.2", "layer.10", "layer.3"):
        bar = page.locator(f'.bar[title^="{name}:"] span')
        assert top(bar) == pytest.approx(axis(np.log10(ERRORS[name])), abs=2)


def test_a_bar_leads_to_its_row_even_when_filtered_out(page):
    page.get_by_label("Filter by name").fill("LAYER.1")
    assert names(page) == ["layer.10", "layer.1"]
    page.click('.bar[title^="layer.3:"]')
    assert page.locator("tr:target:visible td").first.inner_text() == "layer.3"


def test_names_and_paths_stay_text(page):
    assert page.locator("img, b").count() == 0
    assert "<b>a.safetensors" in page.title()
    assert page.locator(".bar").first.get_attribute("title") == f"{MARKUP}: 0.5"


def test_files_that_were_not_read_are_named_as_text(open_diff):
    page = open_diff({"w": np.ones(2)}, {"w": np.ones(2)}, unread="checkpoint-<img>\n.pt")
    assert page.inner_text("h1") == "INCOMPLETE: 1 tensor: 1 same"
    texts = page.locator("dt, dd").all_inner_texts()
    assert texts[4:] == [
        *("Read", "model.safetensors"),
        *("Not read (compare separately, or --exclude)", "<b>a.safetensors (actual)"),
        *("Skipped", "checkpoint-<img>\\n.pt (actual)"),
    ]
    assert page.locator("img, b").count() == 0


@pytest.mark.parametrize(
    ("actual", "expected", "status", "bars"),
    [
        ({"w": np.ones(0)}, {"w": np.ones(0)}, 0, 1),
        ({"w": np.array([np.nan, 1.7e308])}, {"w": np.array([1, -1.7e308])}, 1, 1),
        ({"a": np.ones(2)}, {"b": np.ones(2)}, 1, 0),
    ],
    ids=["empty", "not finite", "no common name"],
)
def test_nothing_to_scale_the_chart_by(open_diff, actual, expected, status, bars):
    page = open_diff(actual, expected, status)
    assert page.locator(".bar").count() == bars
    assert sort_by(page, "max abs") == list(actual | expected)
