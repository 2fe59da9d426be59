"""`akg-compare run` with selections, aggregates and lookups."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from tests.jobs import X
from tests.oracle import assert_same


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("sum x.npy --axis 1 --where mask.npy", "[ 2 12]"),
        ("max x.npy --axis 0 --where mask.npy --initial -1", "[3 4 5]"),
        ("argmin x.npy --axis 1 --keepdims", "[[0]\n [0]]"),
        ("first mask.npy", "2"),
        ("filter x.npy mask.npy", "[2 3 4 5]"),
        ("isin x.npy 1,5,9 --invert --count", "4"),
        ("searchsorted 1,4 x.npy --side right", "[[0 1 1]\n [1 2 2]]"),
        ("bincount x.npy --minlength 7 --where mask.npy", "[0 0 1 1 1 1 0]"),
        ("count mask.npy --axis -1,0", "4"),
        ("isin x.npy -2,5 --count", "1"),
        ("filter x.npy false,true", "[[3 4 5]]"),
    ],
)
def test_the_command_line(tmp_path, monkeypatch, capsys, words, printed):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := np.arange(6).reshape(2, 3))
    np.save("mask.npy", x > 1)
    assert main(["run", *words.split()]) == 0
    assert capsys.readouterr().out.strip() == printed


def test_the_command_line_saves_a_selection_or_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    assert main(["run", "argwhere", "x.npy", "-o", "at.npy"]) == 0
    assert main(["run", "filter", "x.npy", "x.npy", "-o", "at.npy"]) == 2
    assert_same(np.load("at.npy"), np.argwhere(X))


def test_a_reduction_is_exported_with_its_mask(tmp_path):
    assert main(["export", "sum", "int8:n", "--where", "bool:n", "-o", str(tmp_path / "sum")]) == 0
    assert ac.load(tmp_path / "sum")(np.int8([1, 2, 4]), np.array([True, False, True])) == 5
