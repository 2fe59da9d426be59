"""The examples that need no download. Each checks its own answer against NumPy or Arrow."""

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
        ("query6", "of 6,000,000 orders bring"),
        ("parquet_filter", "were late or returned"),
        ("crop_points", "of 2,000,000 points kept"),
        ("accuracy", "top-1 accuracy 8"),
        ("relax_function", "outliers in each row: [2, 0]"),
    ],
)
def test_script(capsys, name, printed):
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
