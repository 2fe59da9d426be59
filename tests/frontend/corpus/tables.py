"""Filters, cleaning and aggregates over columns and feature matrices."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from .inputs import bools, floats, given, idiom, ints

MATRIX = floats(41, 5, dtype="float64")
FINITE = floats(41, 5, dtype="float64", special=False)
GAPPY = floats(41, 5, dtype="float64", special=False, gaps=True)
COLUMN = floats(41, dtype="float64")
AMOUNT = floats(41, dtype="float64", low=0, high=100, special=False)
AGE = ints(41, low=0, high=100)
GROUP = ints(41, low=0, high=5)
FLAG = bools(41)

OPERATORS = {"<": operator.lt, ">=": operator.ge, "!=": operator.ne}
DAYS_IN_MONTH = np.array([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])


@dataclass
class Orders:
    quantity: np.ndarray
    price: np.ndarray
    returned: np.ndarray


@idiom({"age": AGE, "income": AMOUNT, "active": FLAG})
def filter_every_column(table):
    keep = (table["age"] >= 18) & (table["age"] < 65) & (table["active"] | (table["income"] > 50))
    return {name: column[keep] for name, column in table.items()}


@idiom({"age": AGE, "score": COLUMN}, [("age", ">=", 21), ("score", "<", 2.5)])
def apply_predicates(table, predicates):
    masks = [OPERATORS[op](table[name], value) for name, op, value in predicates]
    return functools.reduce(np.logical_and, masks)


@idiom(Orders(ints(41, low=1, high=50), AMOUNT, FLAG), sums=True)
def revenue_of_small_orders(orders):
    chosen = ~orders.returned & (orders.quantity < 24)
    return (orders.price[chosen] * orders.quantity[chosen]).sum()


@idiom(GAPPY, GROUP)
def drop_incomplete_rows(X, y):
    complete = ~np.any(np.isnan(X), axis=1)
    return X[complete], y[complete]


@idiom(GAPPY, 0.15)
def drop_sparse_columns(X, limit):
    return X[:, np.isnan(X).sum(axis=0) / X.shape[0] <= limit]


@idiom(GAPPY, sums=True)
def impute_column_means(X):
    means = np.nanmean(X, axis=0)
    missing = np.where(np.isnan(X))
    X[missing] = np.take(means, missing[1])
    return X


@idiom(GAPPY)
def append_missing_indicators(X):
    missing = np.isnan(X)
    return np.concatenate([np.where(missing, 0.0, X), missing.astype(X.dtype)], axis=1)


@idiom(ints(41, low=-2, high=10, dtype="int32"))
def sentinels_to_nan(answers):
    values = answers.astype(float)
    values[(answers == -1) | (answers == -2) | (answers == 9)] = np.nan
    return values


@idiom(MATRIX)
def data_quality_report(X):
    return {
        "rows": len(X),
        "missing": np.isnan(X).sum(0),
        "infinite": np.isinf(X).sum(0),
        "zeros": X.shape[0] - np.count_nonzero(X, axis=0),
        "out_of_range": (X > 3.9).any(0),
    }


@idiom(FINITE, sums=True)
def standard_scale(X):
    scale = np.sqrt(X.var(axis=0))
    scale[scale < 1e-12] = 1.0
    return (X - X.mean(axis=0)) / scale


@idiom(FINITE, 1.5, sums=True)
def cap_at_sigmas(X, k):
    mu, sigma = np.mean(X, 0), np.std(X, 0)
    return np.clip(X, mu - k * sigma, mu + k * sigma)


@idiom(ints(41, 5, low=0, high=2))
def row_shares(counts):
    totals = counts.sum(axis=1, keepdims=True)
    return np.divide(counts, totals, out=np.zeros(counts.shape), where=totals > 0)


@idiom(GROUP, 5)
def one_hot(codes, n):
    out = np.zeros((codes.size, n), dtype=np.float32)
    out[np.arange(codes.size), codes] = 1
    return out


@idiom(AGE, given([18, 35, 50, 65], "int64"))
def age_bands(age, edges):
    return np.searchsorted(edges, age, side="right")


@idiom(COLUMN)
def histogram_of_finite_values(x):
    counts, edges = np.histogram(x[np.isfinite(x)], bins=8, range=(-4, 4))
    return counts / counts.sum(), edges


@idiom(GROUP, AMOUNT, sums=True)
def group_means(group, value):
    totals = np.bincount(group, weights=value, minlength=5)
    return totals / np.bincount(group, minlength=5).clip(min=1)


@idiom(GROUP, FLAG)
def cross_tabulate(group, outcome):
    table = np.zeros((5, 2), dtype=int)
    np.add.at(table, (group, outcome.astype(int)), 1)
    return table


@idiom(floats(41, dtype="float64", special=False, gaps=True), AMOUNT, sums=True)
def weighted_mean_of_answers(x, weights):
    answered = ~np.isnan(x)
    return np.average(x[answered], weights=weights[answered])


@idiom(AMOUNT, given([0, 12, 50, 80], "float64"), given([0, 0.2, 0.4, 0.45], "float64"), sums=True)
def progressive_tax(income, brackets, rates):
    widths = np.append(np.diff(brackets), np.inf)
    taxable = np.minimum(np.maximum(income[:, None] - brackets, 0), widths)
    return (taxable * rates).sum(axis=1)


@idiom(AMOUNT, FLAG)
def discounted_price(price, member):
    rate = np.select([member & (price >= 50), member, price >= 75], [0.15, 0.05, 0.1], 0.0)
    return np.round(price * (1 - rate), 2)


@idiom(ints(41, low=1896, high=2101), ints(41, low=0, high=14), ints(41, low=0, high=33))
def valid_dates(year, month, day):
    leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    last = DAYS_IN_MONTH[np.clip(month, 1, 12) - 1] + (leap & (month == 2))
    return (month >= 1) & (month <= 12) & (day >= 1) & (day <= last)


@idiom(ints(41, dtype="uint64"), 20)
def hashed_holdout(ids, percent):
    h = ids * np.uint64(0x9E3779B97F4A7C15)
    h ^= h >> np.uint64(32)
    return h % 100 < percent


@idiom(AGE, ints(30, low=0, high=100))
def anti_join(keys, blocked):
    return keys[np.isin(keys, blocked, invert=True)]


@idiom(ints(41, 5, low=0, high=2))
def duplicated_rows(X):
    same = (X[:, None] == X[None]).all(-1)
    return np.tril(same, -1).any(axis=1)


@idiom(floats(41, 5, dtype="float64", low=0, high=1), floats(41, 5, dtype="float64", low=0, high=1))
def changed_cells(old, new):
    return np.argwhere(~np.isclose(old, new, rtol=0.1, atol=0.25, equal_nan=True))


@idiom(FINITE)
def pareto_front(costs):
    no_worse = np.all(costs[:, None, :] <= costs[None, :, :], axis=2)
    better = np.any(costs[:, None, :] < costs[None, :, :], axis=2)
    return ~(no_worse & better).any(axis=0)


@idiom(MATRIX, ints(41, low=0, high=2), 2, 0.25)
def gini_of_split(X, y, feature, threshold):
    left = X[:, feature] <= threshold
    impurity = 0.0
    for side in (left, ~left):
        p = np.sum(y[side] == 1) / side.sum()
        impurity += side.sum() / len(y) * 2 * p * (1 - p)
    return impurity


@idiom(MATRIX)
def clean_columns_in_place(X):
    balance, low, high = X[:, 0], X[:, 1], X[:, 2]
    balance[balance < 0] = 0
    swapped = low > high
    low[swapped], high[swapped] = high[swapped], low[swapped]
    X[:, -1] = X[:, -1] > 0
