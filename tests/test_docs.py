"""Every example in the README, the manual and the docstrings runs, and prints what it shows."""

import contextlib
import doctest
import importlib
import io
import pkgutil
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare import schedules
from akg_compare.cli import main
from akg_compare.frontend import table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = ["akg_compare", *(n.name for n in pkgutil.walk_packages(ac.__path__, "akg_compare."))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.DONT_ACCEPT_TRUE_FOR_1


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("COLUMNS", "200")


def run_session(test):
    report = []
    runner = doctest.DocTestRunner(optionflags=FLAGS)
    assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


def is_shown(printed, shown):
    """`...` stands for part of a line or, alone, for any lines. Columns may have other widths."""

    def lines(text):
        return [" ".join(line.split()) + "\n" for line in text.splitlines()]

    pattern = "".join(
        r"(.*\n)*" if line == "...\n" else ".+".join(map(re.escape, line.split("...")))
        for line in lines(shown)
    )
    return re.fullmatch(pattern, "".join(lines(printed))) is not None


def implied_status(shown):
    if re.search(r"^akg-compare: error:", shown, re.M):
        return 2
    return 1 if re.search(r'^(DIFFERENT:|FAILED:|\{"ok": false)', shown, re.M) else 0


def run_console(text):
    before, *commands = re.split(r"^\$ ", text, flags=re.M)
    assert not before, "a console block starts with a command"
    for command in commands:
        line, _, shown = command.partition("\n")
        program, *words = shlex.split(line, comments=True)
        assert program == "akg-compare", "other programs belong in an sh block"
        terminal = io.StringIO()
        with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
            status = main(words)
        assert is_shown(terminal.getvalue(), shown), f"$ {line}\n{terminal.getvalue()}"
        assert status == implied_status(shown), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, monkeypatch, tmp_path):
    content, names = page.read_text(), {"np": np, "ac": ac}
    if re.search(r"^\$ akg-compare (cache|tune)", content, re.M):
        # These would delete the other tests' kernels, or change their schedules.
        monkeypatch.setenv("AKG_COMPARE_HOME", str(tmp_path / "home"))
    for kind, text in re.findall(r"^```(pycon|console)\n(.*?)^```", content, re.M | re.S):
        if kind == "console":
            run_console(text)
        else:
            test = doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
            run_session(test)
            names = test.globs


@pytest.mark.parametrize(
    "text",
    [
        "$ akg-compare run add 1 2\n4\n",
        "$ akg-compare run add 1 2\n",
        "$ akg-compare run add 1 2\n3\n3\n",
        "$ akg-compare run add 1\n...\n",
        "$ akg-compare --help\nusage: ...\n",
    ],
    ids=["other output", "none shown", "more shown", "a hidden error", "hidden lines"],
)
def test_a_wrong_console_block_fails(text):
    with pytest.raises(AssertionError):
        run_console(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_docstrings():
    for name in ac.__all__:
        getattr(ac, name)
    tests = [
        test
        for name in MODULES
        if not name.endswith("__main__")
        for test in doctest.DocTestFinder().find(importlib.import_module(name))
        if test.examples
    ]
    # The public objects name the package as their module, so only it finds them.
    assert {"akg_compare.less", "akg_compare.diff"} <= {test.name for test in tests}
    assert len(tests) > 40
    for test in tests:
        test.globs = {**test.globs, "np": np, "ac": ac}
        run_session(test)


def test_every_public_function_has_an_example():
    functions = [name for name in ac.__all__ if name.islower()]
    assert [name for name in functions if ">>>" not in getattr(ac, name).__doc__] == []


def test_the_table_of_what_is_traced_is_the_codes_own():
    page = ROOT / "docs/reference/fusion.md"
    shown = re.search(r"(?s)<!-- table -->\n(.*?)\n<!--", page.read_text())[1]
    assert shown == table.as_markdown(), f"put this in {page}:\n{table.as_markdown()}"


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^   ([\w.]+)$", (ROOT / "docs/reference/api.md").read_text(), re.M)
    public = [name for name in dir(ac) if name != "__version__"]
    public += [f"testing.{name}" for name in ac.testing.__all__]
    public += [f"schedules.{name}" for name in schedules.__all__]
    assert sorted(listed) == sorted(public)
