"""Quantise MiniLM's matrices to int8, and rank them by how much of their signal is left.

The last column is the rank that the largest error would give. The model takes 90 MB to
download.

    pip install '.[examples]'
    python examples/rank_quantised.py
"""

import numpy as np
from diff_figures import check_figures
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

import akg_compare as ac

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def through_int8(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round to int8 with one scale for each row, and scale back."""
    scale = np.abs(weights).max(axis=1, keepdims=True) / np.float32(127)
    return np.round(weights / scale).astype(np.int8) * scale


def main() -> None:
    model = load_file(hf_hub_download(MODEL, "model.safetensors"))
    expected = {name: array for name, array in model.items() if name.endswith(".weight")}
    expected = {name: array for name, array in expected.items() if array.ndim == 2}
    actual = {name: through_int8(array) for name, array in expected.items()}

    result = ac.diff_all(actual, expected, min_snr=40)
    print(f"{result.summary()}\nrequired: {result.required}\n")
    by_error = [row.name for row in sorted(result.rows, key=lambda row: -row.report.max_abs)]
    print(f"{'tensor':<48}{'SNR, dB':>8}{'cosine':>10}{'max abs':>10}{'its rank':>10}")
    for row in result.sorted("snr")[:10]:
        report, rank = row.report, by_error.index(row.name) + 1
        figures = f"{report.snr_db:>8.1f}{report.cosine:>10.5f}{report.max_abs:>10.4f}"
        print(f"{row.name:<48}{figures}{rank:>10}")
    check_figures(result, actual, expected)


if __name__ == "__main__":
    main()
