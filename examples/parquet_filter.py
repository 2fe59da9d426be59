"""Filters a Parquet file that has nulls, timestamps and text, and checks the rows against Polars.

python examples/parquet_filter.py     # needs the extra `tables`, pyarrow and polars
"""

import datetime as dt
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import akg_compare as ac

ROWS = 2_000_000
SINCE = dt.datetime(2024, 6, 1, tzinfo=dt.UTC)
LATE = dt.timedelta(days=3)


@ac.fuse
def troubled(orders: Any, since: dt.datetime, late: dt.timedelta) -> Any:
    is_late = orders["delivered"] - orders["placed"] > late
    # An order that was never delivered is kept if it was returned: null or True is True.
    keep = (orders["placed"] >= since) & (is_late | orders["returned"]) & (orders["price"] > 20)
    return orders[keep], orders["price"][keep].sum()


def write_orders(path: Path) -> None:
    rng = np.random.default_rng(0)

    def column(values: Any, kind: Any = None) -> Any:
        return pa.array(values, kind, mask=rng.random(ROWS) < 0.05)

    placed = np.datetime64("2024-01-01", "ms") + rng.integers(0, 366 * 86_400_000, ROWS)
    delivered = placed + rng.integers(0, 96, ROWS).astype("m8[h]")
    columns = {
        "placed": column(placed, pa.timestamp("ms", "Europe/Berlin")),
        "delivered": column(delivered.astype("M8[us]"), pa.timestamp("us", "UTC")),
        "price": column(rng.integers(1, 100, ROWS, dtype="int32")),
        "returned": column(rng.random(ROWS) < 0.1),
        "city": column(rng.choice(["Bonn", "Graz", "Lyon"], ROWS)),
    }
    pq.write_table(pa.table(columns), path)


with tempfile.TemporaryDirectory() as folder:
    write_orders(path := Path(folder, "orders.parquet"))
    rows, total = troubled(pq.read_table(path), SINCE, LATE)
    frame = pl.read_parquet(path)
print(f"{len(rows):,} of {ROWS:,} orders, worth {total:,}, were late or returned")

placed = pl.col("placed").dt.convert_time_zone("UTC")
is_late = pl.col("delivered") - placed.dt.cast_time_unit("us") > LATE
expected = frame.filter(placed >= SINCE, is_late | pl.col("returned"), pl.col("price") > 20)
assert pl.DataFrame(rows).equals(expected)
assert total == expected["price"].sum()
