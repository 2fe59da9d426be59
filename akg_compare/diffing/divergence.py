"""The first row at which the error jumps."""

from collections.abc import Sequence
from typing import Any


def first_divergence(rows: Sequence[Any]) -> str | None:
    return next((row.name for row in rows if row.status == "different"), None)
