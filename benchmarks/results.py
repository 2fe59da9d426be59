"""What a run asks for and what it finds."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

OUT, ALLOCATING, NUMPY = "ours, out=", "ours", "NumPy"
MISSING, NOT_APPLICABLE, FAILED = "missing", "n/a", "FAILED"


@dataclass(frozen=True)
class Settings:
    """The options of a run."""

    rows: str = ""
    # Lower-case names; None is every peer.
    peers: frozenset[str] | None = None
    scale: float = 1.0
    # None leaves the time for a row to its group.
    seconds: float | None = None
    device: str = "cuda"

    def wants_row(self, name: str) -> bool:
        return any(part in name.lower() for part in self.rows.lower().split("|"))

    def wants_peer(self, name: str) -> bool:
        return self.peers is None or name.lower() in self.peers


@dataclass(frozen=True)
class Goal:
    """A figure and its bound. The figure is None where it could not be measured."""

    name: str
    value: float | None
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value <= self.bound if self.at_most else self.value >= self.bound


@dataclass
class Result:
    """One measured row. Times are medians, in seconds."""

    name: str
    times: dict[str, float] = field(default_factory=dict)
    # Why a contender has no time: MISSING, NOT_APPLICABLE or, for our own, FAILED.
    absent: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    limit: float | None = None
    bandwidth: float | None = None
    extra_bytes: dict[str, int] = field(default_factory=dict)
    goals: list[Goal] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return FAILED in self.absent.values()

    @property
    def ours(self) -> float | None:
        """Return the time of the plain call, which allocates its result as each peer does."""
        return None if self.failed else self.times.get(ALLOCATING)

    @property
    def over_out(self) -> float | None:
        return ratio(self.ours, self.times.get(OUT))

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.times if name not in (OUT, ALLOCATING)]
        return min(peers, key=self.times.__getitem__, default=None)

    @property
    def over_limit(self) -> float | None:
        return ratio(self.ours, self.limit)

    def speedup(self, peer: str | None) -> float | None:
        return ratio(self.times.get(peer or ""), self.ours)

    def drop(self, contender: str, status: str, reason: str | Exception) -> None:
        """Record that a contender has no time, and why."""
        if isinstance(reason, Exception):
            first_line = str(reason).strip().partition("\n")[0]
            reason = f"{type(reason).__name__}: {first_line[:160]}"
        self.absent[contender] = status
        self.notes.append(f"{contender}: {reason}")


@dataclass
class Group:
    """The results of one table, and the goals that span them."""

    name: str
    peers: list[str]
    results: list[Result]
    goals: list[Goal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Leave the rows that meet their goals out of the tables.
    only_misses: bool = False


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    """Divide, or return None where a figure is lacking."""
    return None if numerator is None or denominator is None else numerator / denominator


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if a value is lacking: a failed row must not lift it."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    return statistics.geometric_mean(known) if known and known == listed else None
