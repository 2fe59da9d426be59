"""`akg-compare show`, `export` and `cache`."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main

X = np.float32([[0.5, np.nan, 3], [-1, 0.25, 0.75]])


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my rules").mkdir()
    Path("my rules/neighbour_of_rules.py").write_text("TOP = 1.0")
    Path("my rules/rules.py").write_text(
        "import akg_compare as ac\n"
        "from neighbour_of_rules import TOP\n"
        "@ac.fuse(strict=True)\n"
        "def inside(x, low, axis=None):\n"
        "    return ac.count((x >= low) & (x < TOP), axis=axis)\n"
        "def mistaken(x):\n"
        "    return x < undefined\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit('the script ran')\n"
    )
    Path("broken.py").write_text("def f(:")
    Path("exits.py").write_text("raise SystemExit(0)")


def run(line):
    return main(shlex.split(line))


@pytest.mark.parametrize(
    ("options", "first_line", "content"),
    [
        ("", "# ", "prim_func"),
        ("--as llvm", "; ", "fcmp ole"),
        ("--as asm", "# ", "kernel:"),
        ("--target sm_100 --as cuda", "// sm_100", "__global__"),
        ("--target sm_100 --as ptx", "// sm_100", ".target sm_100"),
    ],
)
def test_show(capsys, options, first_line, content):
    assert run(f"show less_equal float32:n,3 float32:3 {options}") == 0
    heading, _, code = capsys.readouterr().out.partition("\n")
    assert heading.startswith(first_line)
    assert heading.endswith("default schedule")
    assert content in code


def test_a_function_of_te_needs_no_specs(capsys):
    Path("own.py").write_text(
        "import akg_compare as ac\n"
        "from tvm import te\n"
        "x = te.placeholder((te.var('n'),), 'int8')\n"
        "odd = te.create_prim_func([x, ac.count(te.compute(x.shape, lambda i: x[i] % 2 == 1))])\n"
    )
    assert run("show own.py:odd --as te") == 0
    assert "% 2 == 1" in capsys.readouterr().out
    assert run("export own.py:odd -o odd") == 0
    assert ac.load("odd")(np.int8([1, 2, -3])) == 2
    for line, text in ("own.py:x", "te.create_prim_func"), ("less", "needs a SPEC"):
        assert run(f"show {line}") == 2
        assert text in capsys.readouterr().err


def test_export_an_operator(capsys):
    assert run("export equal float32:n,3 -0.5 --tolerance 0.3 -o build/near") == 0
    assert capsys.readouterr().out.startswith("Wrote build/near for ")
    np.testing.assert_array_equal(ac.load("build/near")(X, 0.5), abs(X - 0.5) < 0.3, strict=True)


def test_export_a_function_of_a_file():
    assert (
        run("export 'my rules/rules.py:inside' float32:n,3 float32: --axis -1 --name f -o f") == 0
    )
    assert sorted(os.listdir("f")) == ["f.h", "libf.so", "manifest.json"]
    assert ac.load("f")(X, np.float32(0)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show lesser float32:n 1", "lesser is not an operator"),
        ("show less float32 1", "'float32' is not a spec"),
        ("show less float33:n 1", "unsupported dtype float33"),
        ("show less float32:n,-3 1", "axis 1 of shape is -3"),
        ("show less float32:n,--3 1", "cannot name a dimension"),
        ("show less float32:n,,3 1", "cannot name a dimension"),
        ("show less float32:n+1 1", "cannot name a dimension"),
        ("show less float32:2 float32:3", "do not broadcast"),
        ("show less float32:n", "input2"),
        ("show less float32:n 1 --axis 0", "less does not take --axis"),
        ("show count bool:n --axis 1", "axis 1 is out of range"),
        ("show count bool:n --axis x", "not a list of axes"),
        ("show less float32:n 1 --target tpu", "target is 'tpu'"),
        ("show less_equal float32:n,3 float32:3 --as ptx", "no 'ptx' source"),
        ("show diff float32:n float32:n", "diff can be tuned"),
        ("show absent.py:f float32:n", "absent.py is not a file"),
        ("show broken.py:f float32:n", "SyntaxError"),
        ("show exits.py:f float32:n", "SystemExit"),
        ("show 'my rules/rules.py:TOP' float32:n", "defines no function 'TOP'"),
        ("show 'my rules/rules.py:mistaken' float32:n", "NameError"),
        ("export less_equal float32:n,3 float32:3", "-o/--output"),
        ("export less_equal float32:n,3 float32:3 -o ''", "the path is empty"),
        ("export less_equal float32:n,3 float32:3 -o 'my rules'", "would be lost"),
        ("export less_equal float32:n,3 float32:3 -o broken.py/out", "broken.py"),
        ("export less_equal float32:n,3 float32:3 -o out --name a.b", "name is 'a.b'"),
        ("cache empty", "invalid choice"),
    ],
)
def test_bad_usage_is_one_message(capsys, line, message):
    assert run(line) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert message in printed.err
    assert printed.err.count("\n") == 1
    assert sorted(os.listdir()) == ["broken.py", "exits.py", "my rules"]


def test_cache_info_and_clear(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("AKG_COMPARE_HOME", str(tmp_path / "home"))

    def printed(action):
        assert run(f"cache {action}") == 0
        return capsys.readouterr().out

    assert printed("info").startswith("0 kernels, 0.0 MB")
    assert not Path("home").exists()
    kernel = ac.compile(ac.isnan, ac.Spec(("n", 3), "float32"))
    kept = Path("home/kernels/notes.txt"), Path("home/tuning/record.json")
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    assert printed("info").startswith("1 kernel, ")
    assert printed("clear").startswith("Deleted 1 kernel, ")
    assert printed("info").splitlines() == [
        f"0 kernels, 0.0 MB, in {tmp_path}/home/kernels",
        f"1 tuning record in {tmp_path}/home/tuning",
    ]
    assert all(path.exists() for path in kept)
    np.testing.assert_array_equal(kernel(X), np.isnan(X), strict=True)
