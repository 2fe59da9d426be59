"""Scores of classifiers, segmenters, detectors and regressors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .inputs import Description, bools, floats, idiom, ints

LOGITS = floats(41, 5)
CLASSES = ints(41, low=0, high=5)
BINARY = ints(41, low=0, high=2)
SCORES = floats(41, low=0, high=1)
PROBABILITIES = floats(41, low=0, high=1, special=False)
TARGETS = floats(41, dtype="float64", special=False)
SEGMENTS = ints(10, 12, low=0, high=5, dtype="uint8")
DEPTH = floats(10, 12, low=0.5, high=4)
OUTPUT = floats(10, 12)

IGNORE_INDEX = -1


def boxes(count):
    def make(rng):
        corner = floats(count, 2, low=0, high=4, special=False).make(rng)
        size = floats(count, 2, low=1, high=6, special=False).make(rng)
        return np.hstack([corner, corner + size])

    return Description(make)


class Counts(NamedTuple):
    tp: int
    fp: int
    fn: int
    tn: int


@dataclass
class Interval:
    lower: np.ndarray
    upper: np.ndarray


def area(box):
    return (box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1])


@idiom(LOGITS, CLASSES)
def accuracy(logits, labels):
    return np.mean(np.argmax(logits, axis=1) == labels)


@idiom(LOGITS, CLASSES, 2)
def top_k_accuracy(logits, labels, k):
    true_score = logits[np.arange(len(labels)), labels]
    rank = (logits > true_score[:, None]).sum(axis=1)
    return (rank < k).mean() * 100


@idiom(CLASSES, ints(41, low=-1, high=5))
def token_accuracy(predicted, labels):
    counted = labels != IGNORE_INDEX
    return float((predicted[counted] == labels[counted]).sum()) / int(counted.sum())


@idiom(SCORES, BINARY, 0.5)
def confusion_counts(scores, y, threshold):
    p = (scores >= threshold).astype(int)
    return Counts(
        tp=np.sum((p == 1) & (y == 1)),
        fp=np.sum((p == 1) & (y == 0)),
        fn=np.sum((p == 0) & (y == 1)),
        tn=np.sum((p == 0) & (y == 0)),
    )


@idiom(bools(41, 5), bools(41, 5))
def f1_per_label(predicted, actual, eps=1e-9):
    tp = (predicted * actual).sum(0)
    precision, recall = tp / (predicted.sum(0) + eps), tp / (actual.sum(0) + eps)
    f1 = 2 * precision * recall / (precision + recall + eps)
    return {"precision": precision, "recall": recall, "f1": f1}


@idiom(bools(41, 5), bools(41, 5))
def hamming_and_exact_match(predicted, actual):
    wrong = np.not_equal(predicted, actual)
    return [wrong.sum() / np.prod(wrong.shape), 1 - wrong.any(axis=1).mean()]


@idiom(SEGMENTS, ints(10, 12, low=-1, high=5), 5)
def confusion_matrix(predicted, truth, n):
    counted = (truth >= 0) & (truth < n)
    return np.bincount(n * truth[counted] + predicted[counted], minlength=n**2).reshape(n, n)


@idiom(ints(5, 5, low=0, high=100), sums=True)
def scores_from_confusion(matrix):
    hits = np.diag(matrix)
    iou = hits / (matrix.sum(axis=0) + matrix.sum(axis=1) - hits)
    return np.trace(matrix) / matrix.sum(), np.nanmean(iou)


@idiom(SEGMENTS, SEGMENTS, 5)
def iou_per_class(predicted, truth, n):
    iou = np.zeros(n)
    for c in range(n):
        a, b = predicted == c, truth == c
        iou[c] = np.logical_and(a, b).sum() / np.logical_or(a, b).sum()
    return iou


@idiom(floats(5, 10, 12, low=0, high=1), bools(5, 10, 12), sums=True)
def mean_dice(probabilities, truth, smooth=1.0):
    p = (probabilities > 0.5).astype(np.float32).reshape(len(truth), -1)
    t = truth.astype(np.float32).reshape(len(truth), -1)
    return np.mean((2 * (p * t).sum(1) + smooth) / (p.sum(1) + t.sum(1) + smooth))


@idiom(SCORES, BINARY)
def roc_points(scores, y):
    flagged = scores[None, :] >= np.linspace(0, 1, 11)[:, None]
    positive = y.astype(bool)
    tpr = (flagged & positive).sum(axis=1) / positive.sum()
    fpr = (flagged & ~positive).sum(axis=1) / (~positive).sum()
    return fpr, tpr, np.argmax(tpr - fpr)


@idiom(SCORES, BINARY)
def pairwise_auc(scores, y):
    pos, neg = scores[y == 1], scores[y == 0]
    wins = (pos[:, None] > neg).sum() + 0.5 * (pos[:, None] == neg).sum()
    return wins / (pos.size * neg.size)


@idiom(bools(41), sums=True)
def average_precision(relevant):
    precision = np.cumsum(relevant) / np.arange(1, len(relevant) + 1)
    envelope = np.flip(np.maximum.accumulate(np.flip(precision)))
    return envelope[relevant].sum() / max(relevant.sum(), 1)


@idiom(ints(41, 5, low=0, high=5), CLASSES, sums=True)
def mean_reciprocal_rank(retrieved, target):
    hit = retrieved == target.reshape(-1, 1)
    return np.where(hit.any(axis=1), 1.0 / (hit.argmax(axis=1) + 1), 0.0).mean()


@idiom(PROBABILITIES, bools(41), 4, sums=True)
def calibration_error(confidence, correct, bins):
    error = 0.0
    for i in range(bins):
        inside = (confidence > i / bins) & (confidence <= (i + 1) / bins)
        error += np.abs(np.sum(correct - confidence, where=inside)) / confidence.size
    return error


@idiom(BINARY, bools(41))
def demographic_parity_gap(decision, protected):
    return abs(decision[protected].mean() - decision[~protected].mean())


@idiom([CLASSES, CLASSES, CLASSES])
def majority_vote(predictions):
    votes = np.eye(5, dtype=int)[np.vstack(predictions)].sum(axis=0)
    return np.where(votes.max(axis=1) >= 2, votes.argmax(axis=1), -1)


@idiom(boxes(9), boxes(5))
def match_boxes(a, b):
    top_left = np.maximum(a[:, None, :2], b[:, :2])
    bottom_right = np.minimum(a[:, None, 2:], b[:, 2:])
    overlap = np.prod(np.clip(bottom_right - top_left, 0, None), axis=2)
    iou = overlap / (area(a)[:, None] + area(b) - overlap)
    return iou, np.where(iou.max(1) >= 0.3, iou.argmax(1), -1)


@idiom(boxes(9), floats(9, low=0, high=1), (7, 8))
def clip_and_filter_detections(box, scores, image_shape):
    box[:, 0::2] = box[:, 0::2].clip(0, image_shape[1])
    box[:, [1, 3]] = box[:, [1, 3]].clip(0, image_shape[0])
    x1, y1, x2, y2 = np.split(box, 4, axis=1)
    keep = (np.minimum(x2 - x1, y2 - y1).ravel() >= 2) & (scores > 0.25)
    return np.c_[box, scores][keep]


@idiom(floats(9, 5, 2), floats(9, 5, 2), bools(9, 5, share=0.8))
def correct_keypoints(predicted, truth, visible):
    close = np.linalg.norm(predicted - truth, axis=-1) < 3.1
    return (close & visible).sum(axis=0) / visible.sum(axis=0)


@idiom(DEPTH, DEPTH)
def depth_accuracy(predicted, truth):
    valid = (truth > 1e-3) & (truth < 80)
    predicted, truth = predicted[valid], truth[valid]
    ratio = np.maximum(truth / predicted, predicted / truth)
    return tuple((ratio < 1.25**k).mean() for k in (1, 2, 3))


@idiom(TARGETS, floats(41, dtype="float64", special=False, gaps=True), sums=True)
def errors_where_observed(predicted, observed):
    error = predicted - observed
    rmse = np.sqrt(np.nanmean(np.power(error, 2)))
    r2 = 1 - np.nansum(error**2) / np.nansum((observed - np.nanmean(observed)) ** 2)
    return {"rmse": rmse, "r2": r2, "worst": np.nanargmax(np.abs(error))}


@idiom(TARGETS, TARGETS, sums=True)
def percentage_error(predicted, actual):
    nonzero = actual != 0
    return 100 * np.mean(np.abs((actual[nonzero] - predicted[nonzero]) / actual[nonzero]))


@idiom(OUTPUT, OUTPUT, 1.0, "mean", sums=True)
def huber_loss(predicted, target, delta, reduction):
    error = np.abs(predicted - target)
    loss = np.where(error <= delta, 0.5 * error**2, delta * (error - 0.5 * delta))
    if reduction == "none":
        return loss
    return loss.mean(axis=-1) if reduction == "mean" else loss.sum(axis=-1)


@idiom(Interval(floats(41, low=-4, high=0), floats(41, low=0, high=4)), floats(41))
def interval_coverage(interval, y):
    below, above = y < interval.lower, y > interval.upper
    return np.mean(~(below | above)), above.astype(np.int8) - below


@idiom(OUTPUT, OUTPUT, 0.25, 1.0)
def mismatch_report(actual, expected, rtol, atol):
    error = np.abs(actual - expected)
    bad = ~(error <= atol + rtol * np.abs(expected)) & ~(np.isnan(actual) & np.isnan(expected))
    worst = np.unravel_index(np.nan_to_num(error).argmax(), error.shape)
    return {"count": bad.sum(), "largest": error[np.isfinite(error)].max(), "at": worst}


@idiom(OUTPUT)
def survives_half_precision(x):
    back = x.astype(np.float16).astype(x.dtype)
    exact = np.array_equal(x[0, :2], back[0, :2])
    return exact, np.allclose(back, x, rtol=1e-3), np.mean(back == x)


@idiom({"hits": ints(5, low=0, high=100), "seen": ints(5, low=100, high=200)}, LOGITS, CLASSES)
def update_running_totals(state, logits, labels):
    is_class = labels[:, None] == np.arange(logits.shape[-1])
    state["seen"] += is_class.sum(axis=0)
    state["hits"] += is_class[logits.argmax(-1) == labels].sum(axis=0)
    return state["hits"] / state["seen"]
