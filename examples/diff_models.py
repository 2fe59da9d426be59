"""Diff DistilBERT against its float16 copy and against a fine-tuned relative.

Every figure that `akg-compare diff` gives is checked against NumPy in float64. The two models take
540 MB to download.

    pip install '.[examples]'
    python examples/diff_models.py [FOLDER]

FOLDER keeps the float16 copy and a page for each comparison.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

BASE = "distilbert/distilbert-base-uncased"
FINE_TUNED = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def run_diff(*arguments: str | Path) -> str:
    """Return what the command prints. Status 1 only says that there are differences."""
    command = [sys.executable, "-m", "akg_compare", "diff", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.returncode)
    return done.stdout


def ulp_position(values: NDArray[Any]) -> NDArray[np.int64]:
    """Number the floats of a dtype in their order, with both zeros at 0."""
    magnitude = np.abs(values).view(f"u{values.itemsize}").astype(np.int64)
    return np.where(np.signbit(values), -magnitude, magnitude)


def numpy_figures(actual: NDArray[Any], expected: NDArray[Any]) -> dict[str, Any]:
    """Compute the figures of two finite tensors the slow way."""
    narrower = min(actual.dtype, expected.dtype, key=lambda dtype: dtype.itemsize)
    rtol, atol = (1e-3 if narrower == np.float16 else 1.3e-6), 1e-5
    steps = ulp_position(actual.astype(narrower)) - ulp_position(expected.astype(narrower))
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    error = np.abs(got - wanted)
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = np.where(error == 0, 0.0, error / np.abs(wanted))
    return {
        "mismatches": np.count_nonzero(error > atol + rtol * np.abs(wanted)),
        "unequal": np.count_nonzero(error),
        "max_abs": error.max(),
        "max_abs_index": list(np.unravel_index(error.argmax(), error.shape)),
        "max_rel": relative.max(),
        "max_rel_index": list(np.unravel_index(relative.argmax(), error.shape)),
        "max_ulp": np.abs(steps).max(),
    }


def compare(title: str, actual_path: Path, expected_path: Path, page: Path) -> None:
    """Show the start of the table and the verdict, and check every row."""
    lines = run_diff(actual_path, expected_path, "--html", page).splitlines()
    print(f"\n{title}", *lines[:6], "...", lines[-1], sep="\n")

    start = time.perf_counter()
    rows = json.loads(run_diff(actual_path, expected_path, "--json"))["tensors"]
    seconds = time.perf_counter() - start

    actual, expected = load_file(actual_path), load_file(expected_path)
    assert {row["name"] for row in rows} == actual.keys() | expected.keys()
    for row in rows:
        name = row["name"]
        if name not in actual or name not in expected:
            assert row["status"] == ("only_actual" if name in actual else "only_expected")
            continue
        row["max_rel"] = float(row["max_rel"])  # JSON holds infinity as "inf"
        for field, value in numpy_figures(actual[name], expected[name]).items():
            assert row[field] == value, f"{field} of {name} is {row[field]}, not {value}"
    print(f"The whole process took {seconds:.2f} s; all figures equal NumPy's in float64.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Diff real models, and check against NumPy.")
    parser.add_argument("folder", nargs="?", type=Path, help="where to keep the files it writes")
    kept = parser.parse_args().folder
    base, tuned = (Path(hf_hub_download(name, "model.safetensors")) for name in (BASE, FINE_TUNED))
    with tempfile.TemporaryDirectory() as scratch:
        folder = kept or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        half = folder / "float16.safetensors"
        save_file({name: array.astype(np.float16) for name, array in load_file(base).items()}, half)
        compare(f"A float16 copy against {BASE}", half, base, folder / "float16.html")
        compare(f"{FINE_TUNED} against {BASE}", tuned, base, folder / "fine-tuned.html")


if __name__ == "__main__":
    main()
