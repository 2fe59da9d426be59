"""`akg-compare run`."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from akg_compare.cli import main

A = np.float32([[-2e5, -1, 0], [0.5, np.nan, np.inf]])
B = np.float32([-1, np.nan, 0.25])
WHOLE = np.int32([-7, 7, 0])


@pytest.fixture(autouse=True)
def operand_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("whole.npy", WHOLE)
    np.save("two.npy", B[:2])
    np.save("swapped.npy", A.astype(">f4"))
    np.save("objects.npy", np.array([{}], object))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-1])


def run(line):
    return main(["run", *line.split()])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("less_equal a.npy b.npy", np.less_equal(A, B)),
        ("less_equal swapped.npy b.npy", np.less_equal(A, B)),
        ("less a.npy -1e5", np.less(A, -1e5)),
        ("less a.npy -inf", np.less(A, -np.inf)),
        ("less a.npy nan", np.less(A, np.nan)),
        ("less -.5 a.npy", np.less(-0.5, A)),
        ("equal a.npy -1+0j", np.equal(A, -1)),
        ("less whole.npy 99999999999999999999", np.ones(3, bool)),
        ("less a.npy 0.25 --dtype int8", np.less(A, 0.25).astype(np.int8)),
        ("equal a.npy 0.25 --tolerance 0.3", abs(A - 0.25) < 0.3),
        ("equal a.npy nan --equal-nan", np.isnan(A)),
        ("isclose a.npy -2.0 --rtol 0.5 --atol 1", np.isclose(A, -2, rtol=0.5, atol=1)),
        ("divide whole.npy -2 --rounding-mode floor", WHOLE // -2),
        ("where false 1.0 b.npy", B),
        ("astype whole.npy --dtype float32", WHOLE.astype(np.float32)),
        ("isnan a.npy", np.isnan(A)),
        ("add 1 2", np.array(3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_results_are_those_of_numpy(line, expected):
    assert run(f"{line} -o out.npy") == 0
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)


def test_the_result_is_printed_without_an_output_file(capsys):
    assert run("less_equal a.npy b.npy") == 0
    assert capsys.readouterr().out == f"{np.less_equal(A, B)}\n"


@pytest.mark.parametrize("output", ["", "-o out.npy"])
def test_count(capsys, output):
    assert run(f"less a.npy 0.75 --count {output}") == 0
    assert capsys.readouterr().out == "4\n"
    assert Path("out.npy").exists() == bool(output)


def test_count_alone_stores_no_mask(capsys):
    values = np.arange(8192, dtype=np.float32)
    np.save("row.npy", values)
    np.save("column.npy", values[:, None])
    run("less column.npy row.npy --count")  # compiles
    tracemalloc.start()
    run("less column.npy row.npy --count")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert capsys.readouterr().out.split() == [str(8192 * 8191 // 2)] * 2
    assert peak < 8192 * 8192 // 16


def test_the_output_may_replace_an_input():
    assert run("less_equal a.npy b.npy -o a.npy") == 0
    np.testing.assert_array_equal(np.load("a.npy"), np.less_equal(A, B), strict=True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("less a.npy two.npy", ["(2, 3)", "(2,)", "a.npy", "two.npy"]),
        ("less a.npy absent.npy", ["absent.npy", "neither a number nor a file"]),
        ("less cut.npy 1", ["cut.npy is cut off"]),
        ("less objects.npy 1", ["objects.npy is an object array"]),
        ("less a.npy", ["input1, input2", "got 1"]),
        ("astype a.npy", ["astype needs --dtype"]),
        ("lesser a.npy 1", ["lesser", "less_equal"]),
        ("less a.npy 1 --rtol 1", ["less does not take --rtol", "--dtype"]),
        ("equal a.npy 1 --tolerance -1", ["--tolerance", "0 or more"]),
        ("less a.npy 1 --dtype text", ["--dtype", "float32"]),
        ("less a.npy 1 --dtype bfloat16", ["cannot record --dtype bfloat16"]),
        ("less a.npy 1 --dtype float8_e5m2", ["cannot record"]),
        ("add whole.npy 99999999999", ["int32", "whole.npy"]),
        ("divide whole.npy 0 --rounding-mode floor", ["zero"]),
        ("less a.npy 1 -o out.npz", ["end its name in .npy"]),
        ("less a.npy 1 -o absent/out.npy", ["absent/out.npy: No such file"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_message_and_changes_no_file(capsys, line, words):
    Path("out.npy").write_text("earlier")
    before = sorted(os.listdir())
    assert run(f"-o out.npy {line}") == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert [word for word in words if word not in err] == []
    assert Path("out.npy").read_text() == "earlier"
    assert sorted(os.listdir()) == before
