"""Top-1 accuracy, a confusion matrix and the first mistake, from a classifier's logits.

python examples/accuracy.py
"""

from typing import Any

import numpy as np

import akg_compare as ac

SAMPLES, CLASSES, UNLABELLED = 200_000, 21, 255


@ac.fuse
def evaluate(logits: Any, labels: Any, classes: int) -> Any:
    guess, counts = ac.argmax(logits, axis=1), labels != UNLABELLED
    pairs = labels.astype("int64") * classes + guess
    confusion = ac.bincount(pairs, minlength=classes * classes, where=counts)
    return ac.mean(guess == labels, where=counts), confusion, ac.first(counts & (guess != labels))


rng = np.random.default_rng(0)
labels = rng.integers(0, CLASSES, SAMPLES, dtype="uint8")
logits = rng.normal(size=(SAMPLES, CLASSES)).astype("float32")
logits[np.arange(SAMPLES), labels] += 3
labels[::50] = UNLABELLED

accuracy, confusion, mistake = evaluate(logits, labels, CLASSES)
print(f"top-1 accuracy {accuracy:.1%}; the first mistake is sample {mistake}")
print(confusion.reshape(CLASSES, CLASSES)[:4, :4])

guess, counts = logits.argmax(axis=1), labels != UNLABELLED
expected = np.zeros((CLASSES, CLASSES), "int64")
np.add.at(expected, (labels[counts], guess[counts]), 1)
assert np.array_equal(confusion, expected.ravel())
assert accuracy == expected.trace() / expected.sum()
assert mistake == np.flatnonzero(counts & (guess != labels))[0]
