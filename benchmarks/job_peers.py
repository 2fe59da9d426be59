"""Each peer's best form of the jobs, on data that is already in its own type.

A peer has a method for each kind of job that it can do. Its module is imported on first use.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.machine import CORES
from benchmarks.results import NUMPY


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


pl, pa, pc, duckdb, torch = map(_Lazy, ("polars", "pyarrow", "pyarrow.compute", "duckdb", "torch"))
loops = _Lazy("benchmarks.numba_jobs")


class Peer:
    module = "numpy"

    @classmethod
    def own(cls, operands: Sequence[Any]) -> list[Any]:
        """Return the operands as this library holds them."""
        return [cls.array(x) if isinstance(x, np.ndarray) else cls.scalar(x) for x in operands]

    array = staticmethod(lambda x: x)
    # 32 bits, or the data would be widened.
    scalar = staticmethod(lambda x: np.float32(x) if isinstance(x, float) else np.int32(x))
    to_numpy = staticmethod(np.asarray)


def _kept(day: Any, discount: Any, quantity: Any, *bounds: Any) -> Any:
    start, stop, low, high, most = bounds
    return (
        (day >= start) & (day < stop) & (discount >= low) & (discount <= high) & (quantity < most)
    )


class NumPy(Peer):
    select = staticmethod(lambda x, bound: x[x < bound])
    positions = staticmethod(lambda x, bound: np.flatnonzero(x < bound))
    first = staticmethod(lambda x, bound: np.argmax(x > bound))
    highest = staticmethod(lambda x, bound: np.where(x < bound, x, -np.inf).max())
    correct = staticmethod(lambda logits, labels: np.count_nonzero(logits.argmax(1) == labels))
    isin, search = staticmethod(np.isin), staticmethod(np.searchsorted)
    confusion = staticmethod(lambda truth, guess: np.bincount(truth.astype(np.intp) * 21 + guess))

    @staticmethod
    def crop(points: Any, radius: Any) -> Any:
        # In float64, as ours is, so that a point on the edge falls on the same side.
        squares = (points * points) @ np.ones(3)
        return np.compress(squares.astype(np.float32) < radius * radius, points, axis=0)

    @staticmethod
    def revenue(day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
        rows = np.flatnonzero(_kept(day, discount, quantity, *bounds))
        return (price[rows] * discount[rows]).sum()


class Torch(Peer):
    module, scalar = "torch", staticmethod(lambda x: x)
    select = staticmethod(lambda x, bound: x[x < bound])
    positions = staticmethod(lambda x, bound: torch.nonzero(x < bound)[:, 0])
    first = staticmethod(lambda x, bound: (x > bound).view(torch.uint8).argmax())
    highest = staticmethod(lambda x, bound: torch.where(x < bound, x, -np.inf).amax())
    correct = staticmethod(lambda logits, labels: (logits.argmax(1) == labels).sum())
    search = staticmethod(lambda edges, x: torch.searchsorted(edges, x))
    confusion = staticmethod(lambda truth, guess: torch.bincount(truth.short() * 21 + guess))

    @staticmethod
    def array(x: np.ndarray) -> Any:
        torch.set_num_threads(CORES)
        return torch.from_numpy(x)

    @staticmethod
    def crop(points: Any, radius: float) -> Any:
        squares = (points * points).double() @ torch.ones(3, dtype=torch.float64)
        return points[squares.float() < radius * radius]

    @staticmethod
    def revenue(day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
        return torch.where(_kept(day, discount, quantity, *bounds), price * discount, 0).sum()


def _query(expression: Any, *columns: Any) -> Any:
    """Run an expression of the columns a, b, c and d on all threads."""
    table = pl.LazyFrame(dict(zip("abcd", columns, strict=False)))
    return table.select(expression).collect(engine="streaming").to_series()


class Polars(Peer):
    module, scalar = "polars", staticmethod(lambda x: x)
    array = staticmethod(lambda x: pl.Series(x))
    to_numpy = staticmethod(lambda found: np.squeeze(np.asarray(found)))
    select = staticmethod(lambda x, bound: x.filter(x < bound))
    positions = staticmethod(lambda x, bound: (x < bound).arg_true())
    first = staticmethod(lambda x, bound: (x > bound).arg_max())
    highest = staticmethod(lambda x, t: _query(pl.col("a").filter(pl.col("a") < t).max(), x))
    isin = staticmethod(lambda x, values: _query(pl.col("a").is_in(values.implode()), x))
    search = staticmethod(lambda edges, x: edges.search_sorted(x, "left"))

    @staticmethod
    def revenue(day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
        table = pl.LazyFrame({"a": day, "b": discount, "c": quantity, "d": price})
        kept = table.filter(_kept(*map(pl.col, "abc"), *bounds))
        return kept.select((pl.col("d") * pl.col("b")).sum()).collect(engine="streaming").item()


class Arrow(Peer):
    module = "pyarrow"
    array = staticmethod(lambda x: pa.array(x))
    scalar = staticmethod(lambda x: pa.scalar(Peer.scalar(x)))
    to_numpy = staticmethod(lambda x: np.asarray(x.as_py() if hasattr(x, "as_py") else x))
    select = staticmethod(lambda x, bound: x.filter(pc.less(x, bound)))
    positions = staticmethod(lambda x, bound: pc.indices_nonzero(pc.less(x, bound)))
    first = staticmethod(lambda x, bound: pc.index(pc.greater(x, bound), True))
    highest = staticmethod(lambda x, bound: pc.max(x.filter(pc.less(x, bound))))
    isin = staticmethod(lambda x, values: pc.is_in(x, values))

    @staticmethod
    def revenue(day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
        table = pa.table({"a": day, "b": discount, "c": quantity, "d": price})
        kept = table.filter(_kept(*map(pc.field, "abc"), *bounds))
        return pc.sum(pc.multiply(kept["d"], kept["b"]))


class DuckDB(Peer):
    """Its queries that give one number, on a table in its own storage."""

    module = "duckdb"

    @classmethod
    def own(cls, operands: Sequence[Any]) -> list[Any]:
        columns = dict(zip("abcd", (x for x in operands if np.ndim(x)), strict=False))
        database = duckdb.connect(config={"threads": CORES})
        database.register("given", columns)
        database.execute("CREATE TABLE t AS SELECT * FROM given")
        return [database, *(x for x in operands if not np.ndim(x))]

    @staticmethod
    def highest(database: Any, bound: float) -> Any:
        return database.execute("SELECT max(a) FROM t WHERE a < ?::FLOAT", [bound]).fetchone()[0]

    @staticmethod
    def revenue(database: Any, *bounds: Any) -> Any:
        where = "a >= ? AND a < ? AND b >= ?::FLOAT AND b <= ?::FLOAT AND c < ?::FLOAT"
        return database.execute(f"SELECT sum(d * b) FROM t WHERE {where}", bounds).fetchone()[0]


class Numba(Peer):
    module = "numba"
    select = staticmethod(lambda *given: loops.select(*given))
    positions = staticmethod(lambda *given: loops.positions(*given))
    crop = staticmethod(lambda *given: loops.crop(*given))
    revenue = staticmethod(lambda *given: loops.revenue(*given))
    highest = staticmethod(lambda *given: loops.highest(*given))
    correct = staticmethod(lambda *given: loops.correct(*given))
    search = staticmethod(lambda *given: loops.search(*given))
    confusion = staticmethod(lambda *given: loops.confusion(*given))


PEERS: dict[str, type[Peer]] = {
    NUMPY: NumPy,
    "Polars": Polars,
    "pyarrow": Arrow,
    "DuckDB": DuckDB,
    "torch": Torch,
    "Numba": Numba,
}
