"""The package works where users install it: from an sdist's wheel, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAM = """
import numpy as np, akg_compare as ac, akg_compare.schedules as schedules
from akg_compare.cli import main
assert "installed" in ac.__file__ and "installed" in schedules.__file__
kernel = ac.compile(ac.less, ac.Spec(("n",), "float32"), 0.0)
kernel = ac.load(kernel.export("exported", name="below"))
print(ac.less([1, 3], 2).tolist(), kernel(np.float32([1, 3]), 2.0).tolist())
"""


def test_a_wheel_has_every_file_and_runs_elsewhere_with_no_c_compiler(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    leave_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leave_out)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
        shipped = set(archive.namelist())

    package = source / "akg_compare"
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
    )
    assert {str(each.relative_to(source)) for each in files if each.suffix != ".pyc"} <= shipped
    assert {name.partition("/")[0] for name in shipped if ".dist-info" not in name} == {
        "akg_compare"
    }
    # With no `cc` to be found, the `toolchain` extra links the kernels.
    environment = {"PYTHONPATH": str(installed), "PATH": "", "AKG_COMPARE_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[True, False] [True, False]\n", done.stderr


def test_the_demo_agrees_with_numpy():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("yes")) == (0, 6), done.stdout + done.stderr
