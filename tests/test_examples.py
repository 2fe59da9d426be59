"""The examples that need no download. Each checks its own answer against NumPy or Arrow."""

import importlib.metadata
import os
import runpy
import subprocess
import sys

import pytest

from tests.processes import PATIENCE, ROOT, run_python

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("column_filter", "rows kept, by a mask of 125,001 bytes"),
        ("image_in_range", "of 2,073,600 pixels are green"),
        ("attention_mask", ", 1 is NaN"),
        ("top_k_logits", "400 of 1,215,488 logits"),
        ("query6", "of 6,000,000 orders bring"),
        ("parquet_filter", "were late or returned"),
        ("crop_points", "of 2,000,000 points kept"),
        ("accuracy", "top-1 accuracy 8"),
        ("outliers", "40 of 40 faults found"),
        ("relax_function", "outliers in each row: [2, 0]"),
    ],
)
def test_script(all_strict, capsys, name, printed):
    if name == "column_filter":
        pytest.importorskip("pyarrow")
    runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert printed in capsys.readouterr().out


def test_own_schedule():
    # In a process of its own, because TVM's thread pool pins the caller to one core.
    printed = run_python(f"import runpy; runpy.run_path({str(EXAMPLES / 'own_schedule.py')!r})")
    assert 'CUDA schedule: extern "C" __global__' in printed


def test_export_c(tmp_path):
    done = subprocess.run(
        [EXAMPLES / "export_c/build.sh", tmp_path / "with space"],
        cwd=ROOT,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("2 in range: 0.07 0.5\n")
    moved = (tmp_path / "with space").rename(tmp_path / "moved")
    assert subprocess.check_output([moved / "main"], env={}) == b"2 in range: 0.07 0.5\n"


def python_with_only(folder, *packages):
    """Returns a program that runs Python with these installed packages and no others."""
    folder.mkdir()
    for package in map(importlib.metadata.distribution, packages):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (folder / top).symlink_to(package.locate_file(top))
    program = folder / "python"
    program.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" -S "$@"\n')
    program.chmod(0o700)
    return str(program)


def test_export_te(tmp_path):
    bare = python_with_only(tmp_path / "bare", "apache-tvm-ffi", "typing-extensions", "numpy")
    done = subprocess.run(
        [EXAMPLES / "export_te/build.sh", tmp_path / "with space", "2"],
        cwd=ROOT,
        # A tuning record must not reach the other tests.
        env=os.environ
        | {"PYTHON": sys.executable, "BARE_PYTHON": bare, "AKG_COMPARE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    # Those of 0 to 262,143 that leave 0 or 10 when divided by 11, and one NaN.
    is_far = [n % 11 in (0, 10) or n == 5 for n in range(256 * 1024)]
    for caller, error in (("C++", "centre has rank 2"), ("Python", "x is a tensor of float64")):
        assert f"{caller}: {sum(is_far)} outliers, {sum(is_far[:1024])} in the first" in done.stdout
        assert f"{caller}: outliers: {error}" in done.stdout
