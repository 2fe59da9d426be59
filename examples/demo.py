"""Compares real-sized tensors with akg-compare and with NumPy: the same answers, and the times."""

import statistics
import sys
import timeit
from collections.abc import Callable

import numpy as np
from rich.console import Console
from rich.table import Table

import akg_compare as ac


@ac.fuse
def count_in_range(x, low, high):
    return ac.count((x >= low) & (x < high))


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=7))


def main() -> int:
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 2048, 4096), np.float32)
    a[0, :4] = np.nan, np.inf, -0.0, 1e-45
    half_a, half_b, by_column = a.astype(np.float16), b.astype(np.float16), np.asfortranarray(b)
    image, bound = rng.integers(0, 256, (2160, 3840, 3), np.uint8), np.uint8([200, 180, 90])

    rows = {
        "a <= b, float32": lambda library: library.less_equal(a, b),
        "a <= b, float16": lambda library: library.less_equal(half_a, half_b),
        "a <= b, b transposed": lambda library: library.less_equal(a, by_column),
        "4K image <= one colour": lambda library: library.less_equal(image, bound),
        "isclose(a, b)": lambda library: library.isclose(a, b),
        "count((a >= 0) & (a < 1))": lambda library: (
            count_in_range(a, 0, 1) if library is ac else np.count_nonzero((a >= 0) & (a < 1))
        ),
    }
    print("Kernels are compiled on the first run, and cached after that.")
    table = Table("8 million elements or more", "same answer", "NumPy", "akg-compare", "speed-up")
    all_agree = True
    for name, run in rows.items():
        agrees = np.array_equal(run(ac), run(np))
        theirs, ours = (milliseconds(lambda run=run, each=each: run(each)) for each in (np, ac))
        verdict = "yes" if agrees else "NO"
        table.add_row(name, verdict, f"{theirs:.1f} ms", f"{ours:.1f} ms", f"{theirs / ours:.1f}x")
        all_agree &= agrees
    Console().print(table)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
