"""Every example in the README, the manual and the docstrings runs, and prints what it shows."""

import doctest
import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [each.name for each in pkgutil.walk_packages(ac.__path__, "akg_compare.")]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_session(test):
    report = []
    runner = doctest.DocTestRunner(optionflags=FLAGS)
    assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, capsys):
    names = {"np": np, "ac": ac}
    for kind, text in re.findall(r"^```(pycon|console)\n(.*?)^```", page.read_text(), re.M | re.S):
        if kind == "pycon":
            test = doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
            run_session(test)
            names = test.globs
            continue
        for command in re.findall(r"^\$ akg-compare (.*)", text, re.M):
            status = main(shlex.split(command, comments=True))
            assert status in ((0, 1) if command.startswith("diff") else (0,)), (
                capsys.readouterr().err
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_docstrings():
    tests = [
        test
        for name in MODULES
        if not name.endswith("__main__")
        for test in doctest.DocTestFinder().find(importlib.import_module(name))
        if test.examples
    ]
    assert len(tests) > 40
    for test in tests:
        test.globs = {**test.globs, "np": np, "ac": ac}
        run_session(test)


def test_every_public_function_has_an_example():
    functions = [name for name in ac.__all__ if name.islower()]
    assert [name for name in functions if ">>>" not in getattr(ac, name).__doc__] == []
