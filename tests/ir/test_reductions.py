"""A new reduction is its row and its public function. These are added to a copy of the package."""

import shutil
import subprocess
import sys

from tests.processes import PATIENCE, ROOT

ROWS = """
    "total": Reduction(operator.add, lambda _: 0, lambda dtype: dtype),
    "product": Reduction(operator.mul, lambda _: 1, lambda dtype: dtype),
    "least": Reduction(Node.minimum, highest, lambda dtype: dtype),
"""
FUNCTION = """
def {name}(input1, axis=None, *, keepdims=False):
    return reduce("{name}", input1, axis, keepdims)
"""
PROGRAM = """
import dask.array as da
import numpy as np
import akg_compare as ac
from akg_compare.api.reductions import least, product, total
from tests import backends, processes, te_builds
from tests.oracle import assert_same

rng = np.random.default_rng(0)
whole = rng.integers(-128, 128, (300, 1001), dtype="int8") | 1
real = rng.integers(-9, 9, (300, 1001)).astype("float32")
real[7, 11] = np.nan
CASES = [
    (total, np.add, whole.astype("int32") << 24, None),
    (total, np.add, real.astype("float64"), 1),
    (product, np.multiply, whole, 0),
    (least, np.minimum, real.astype("float16"), 0),
    (least, np.minimum, real, None),
    (least, np.minimum, whole, 1),
]
for function, ufunc, x, axis in CASES:
    expected = ufunc.reduce(x, axis, dtype=x.dtype)
    with processes.threads(3):
        assert_same(function(x, axis), expected)
    assert_same(backends.Cuda().run(function, x, axis), expected)
    assert_same(function(da.from_array(x, 200), axis).compute(), expected)
    assert_same(te_builds.runner(te_builds.unscheduled)(lambda t: function(t, axis), x), expected)
    assert ac.infer(function, ac.Spec(x.shape, x.dtype), axis=axis).shape == expected.shape
assert product(whole[:0]) == 1
kernel = ac.compile(lambda x: x > least(x, 1, keepdims=True), ac.Spec(("n", "m"), "float32"))
assert_same(kernel(real), real > real.min(1, keepdims=True))
print(ac.__file__)
"""


def test_a_row_and_a_function_serve_every_target(tmp_path):
    package = tmp_path / "akg_compare"
    shutil.copytree(ROOT / "akg_compare", package)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    table, start = package / "ir/reductions.py", "REDUCTIONS: dict[str, Reduction] = {"
    table.write_text(table.read_text().replace(start, start + ROWS))
    with (package / "api/reductions.py").open("a") as functions:
        functions.writelines(FUNCTION.format(name=name) for name in ("total", "product", "least"))
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.strip() == str(package / "__init__.py"), done.stderr
