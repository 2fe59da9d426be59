"""The outcome of a comparison as one HTML page that needs no other file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from akg_compare.diffing.outcome import STATUSES, Outcome, Row
from akg_compare.diffing.report import format_error, format_share
from akg_compare.diffing.text import printable

_MOST_TICKS = 8


class LogScale(NamedTuple):
    """The chart's axis, from one power of ten to another."""

    low: int
    high: int

    @classmethod
    def covering(cls, rows: Sequence[Row]) -> LogScale:
        """Return the axis on which every finite error but 0 has a visible bar."""
        errors = [row.report.max_abs for row in rows if row.report is not None]
        powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [0.0]
        return cls(math.floor(min(powers) - 0.3), math.ceil(max(powers)))

    def height(self, error: float) -> float:
        """Return the height of an error's bar, in percent."""
        return min(self._percent(math.log10(error)), 100.0) if error else 0.0

    def ticks(self) -> list[tuple[str, float]]:
        """Return the labels of the axis and their heights."""
        step = math.ceil((self.high - self.low) / _MOST_TICKS)
        return [(f"1e{p}", self._percent(p)) for p in range(self.high, self.low - 1, -step)]

    def _percent(self, power: float) -> float:
        return round(100 * (power - self.low) / (self.high - self.low), 3)


def render_page(outcome: Outcome) -> str:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters.update(printable=printable, figure=format_error, share=format_share)
    position = {row.name: position for position, row in enumerate(outcome.rows)}
    scale = LogScale.covering(outcome.rows)
    paths = dict(zip(("actual", "expected"), outcome.sides, strict=True))
    page = environment.get_template("page.html")
    return page.render(paths, outcome=outcome, position=position, statuses=[*STATUSES], scale=scale)


def render_embedded(outcome: Outcome) -> str:
    return render_page(outcome)
