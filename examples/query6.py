"""TPC-H query 6: the revenue of a year's discounted small orders, from one pass over four columns.

python examples/query6.py
"""

import math
from typing import Any

import numpy as np

import akg_compare as ac

ROWS = 6_000_000


@ac.fuse
def revenue(day: Any, discount: Any, quantity: Any, price: Any, first_day: int) -> Any:
    in_year = (day >= first_day) & (day < first_day + 365)
    wanted = in_year & (discount >= 0.05) & (discount <= 0.07) & (quantity < 24)
    return ac.sum(price * discount, where=wanted), ac.count(wanted)


rng = np.random.default_rng(0)
day = rng.integers(8036, 10_562, ROWS, dtype="int32")
discount = rng.integers(0, 11, ROWS) / 100
quantity = rng.integers(1, 51, ROWS, dtype="int8")
price = rng.uniform(900, 105_000, ROWS).round(2)

total, orders = revenue(day, discount, quantity, price, 8766)
print(f"{orders:,} of {ROWS:,} orders bring {total:,.2f}")

# The total is the exact sum, rounded once.
rows = (day >= 8766) & (day < 9131) & (discount >= 0.05) & (discount <= 0.07) & (quantity < 24)
assert (total, orders) == (math.fsum(price[rows] * discount[rows]), rows.sum())
