"""Apply a causal, windowed, padded attention mask without ever storing it.

python examples/attention_mask.py
"""

from typing import Any

import numpy as np

import akg_compare as ac

TOKENS, WINDOW = 512, 128


def allowed(query: Any, key: Any, length: Any, window: int) -> Any:
    return (key <= query) & (query - key < window) & (key < length)


@ac.fuse
def masked(scores: Any, query: Any, key: Any, length: Any, window: int) -> Any:
    return ac.where(allowed(query, key, length, window), scores, -np.inf)


key = np.arange(TOKENS, dtype="int32")
positions = key[:, None], key, np.int32([512, 300, 77, 0])[:, None, None], WINDOW
scores = np.random.default_rng(0).normal(size=(4, TOKENS, TOKENS)).astype("float16")
# The first is hidden with its position. The second is visible, and must stay a NaN.
scores[0, 3, 9] = scores[0, 9, 3] = np.nan

# The same function runs on NumPy arrays, step by step, and fused, in one pass.
mask = allowed(*positions)
assert np.array_equal(ac.fuse(allowed)(*positions), mask)
result = masked(scores, *positions)
assert np.array_equal(result, np.where(mask, scores, -np.inf), equal_nan=True)
print(
    f"{ac.count(mask):,} of {mask.size:,} scores are visible, {ac.count(ac.isnan(result))} is NaN"
)
