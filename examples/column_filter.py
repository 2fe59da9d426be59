"""Filter three columns in one pass, into the packed bits that Arrow takes as a mask.

pip install pyarrow
python examples/column_filter.py
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import akg_compare as ac

ROWS = 1_000_003


@ac.fuse
def wanted(day: Any, discount: Any, quantity: Any, first_day: int) -> Any:
    in_year = (day >= first_day) & (day < first_day + 365)
    return ac.packbits(in_year & (discount >= 0.05) & (discount <= 0.07) & (quantity < 24))


rng = np.random.default_rng(0)
day = rng.integers(8000, 10_500, ROWS, dtype="int32")
discount = (rng.integers(0, 11, ROWS) / 100).astype("float32")
quantity = rng.integers(1, 51, ROWS).astype("float32")
quantity[::7] = np.nan

bits = wanted(day, discount, quantity, 8766)
mask = pa.Array.from_buffers(pa.bool_(), ROWS, [None, pa.py_buffer(bits)])
table = pa.table({"day": day, "discount": discount, "quantity": quantity})
kept = table.filter(mask)

# Arrow's own filter agrees. The bounds are float32 there too, or it would lose the rows at 0.07.
low, high = (pa.scalar(each, pa.float32()) for each in (0.05, 0.07))
in_year = (pc.field("day") >= 8766) & (pc.field("day") < 8766 + 365)
in_band = (pc.field("discount") >= low) & (pc.field("discount") <= high)
assert kept.equals(table.filter(in_year & in_band & (pc.field("quantity") < 24)))
print(f"{kept.num_rows:,} of {ROWS:,} rows kept, by a mask of {bits.nbytes:,} bytes")
