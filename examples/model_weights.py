"""Ask questions of a real model's weights, each checked against NumPy and timed beside it.

The model takes 90 MB to download.

    pip install '.[examples]'
    python examples/model_weights.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import akg_compare as ac

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RUNS = 9


@ac.fuse
def count_small(weights: Any, bound: Any) -> Any:
    return ac.count(abs(weights) < bound)


@ac.fuse
def rows_with_outliers(weights: Any, low: Any, high: Any) -> Any:
    return ac.any((weights < low) | (weights > high), axis=-1)


def milliseconds(function: Callable[[], object]) -> float:
    """Return the median time of a call."""
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    model = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = model["embeddings.word_embeddings.weight"]
    half = weights.astype(np.float16)
    mean, spread = weights.mean(axis=0), weights.std(axis=0)
    low, high = mean - 4 * spread, mean + 4 * spread

    questions: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "weights at most their column's mean": (
            lambda: ac.less_equal(weights, mean),
            lambda: weights <= mean,
        ),
        "weights that float16 holds exactly": (
            lambda: ac.equal(half, weights),
            lambda: half == weights,
        ),
        "float16 weights above 0.1": (
            lambda: ac.greater(half, 0.1),
            lambda: half > 0.1,
        ),
        "weights within 0.01 of zero": (
            lambda: count_small(weights, 0.01),
            lambda: np.count_nonzero(abs(weights) < 0.01),
        ),
        "tokens with a weight 4 deviations out": (
            lambda: rows_with_outliers(weights, low, high),
            lambda: np.any((weights < low) | (weights > high), axis=-1),
        ),
        "float16 copy is close": (
            lambda: ac.allclose(half, weights, rtol=1e-3, atol=1e-5),
            lambda: np.allclose(half, weights, rtol=1e-3, atol=1e-5),
        ),
    }

    print(f"The word embeddings of {MODEL}: {weights.dtype} {weights.shape}\n")
    print(f"{'':<40}{'answer':>12}{'ours, ms':>10}{'NumPy, ms':>11}{'ratio':>8}")
    for question, (ours, numpys) in questions.items():
        result = ours()
        np.testing.assert_array_equal(result, numpys())
        answer = str(np.count_nonzero(result) if np.ndim(result) else result)
        our_time, numpy_time = milliseconds(ours), milliseconds(numpys)
        ratio = numpy_time / our_time
        print(f"{question:<40}{answer:>12}{our_time:>10.2f}{numpy_time:>11.2f}{ratio:>7.1f}x")
    print("\nEvery result equals NumPy's.")


if __name__ == "__main__":
    main()
