"""What a comparison finds beside its rows: other settings, and data that it could not compare."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

from akg_compare.verify.formats.tensors import Listing
from akg_compare.verify.models.outcome import Row
from akg_compare.verify.models.selection import NameFilter

Entry = TypeVar("Entry")


def other_settings(
    actual: Listing, expected: Listing, selection: NameFilter
) -> dict[str, tuple[object, object]]:
    """Return the settings that both sides have with different values."""
    one, other = _meeting(actual.settings, expected.settings, selection)
    shared = ((n, one[n], other[n]) for n in other if n in one and not selection.excludes(n))
    # A NaN equals another only as text.
    return {name: (a, b) for name, a, b in shared if a != b and repr(a) != repr(b)}


def unread_entries(
    actual: Listing, expected: Listing, selection: NameFilter
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the kinds of the unread entries: those whose bytes are equal, and the rest."""
    one, other = _meeting(actual.unread, expected.unread, selection)
    equal: dict[str, str] = {}
    rest: dict[str, str] = {}
    for name, entry in (one | other).items():
        if selection.wants(name):
            is_equal = entry.digest is not None and one.get(name) == other.get(name)
            (equal if is_equal else rest)[name] = entry.kind + ", with equal bytes" * is_equal
    return equal, rest


def share_compared(rows: Iterable[Row]) -> float:
    """Return the share of the larger side's elements that lie under names which both sides have."""
    both = [0, 0]
    every = [0, 0]
    for row in rows:
        for place, side in enumerate((row.actual, row.expected)):
            size = math.prod(side.shape or ()) if side else 0
            every[place] += size
            both[place] += size if row.actual and row.expected else 0
    return min(part / whole if whole else 1.0 for part, whole in zip(both, every, strict=True))


def _meeting(
    one: Mapping[str, Entry], other: Mapping[str, Entry], selection: NameFilter
) -> list[dict[str, Entry]]:
    """Rename what does not meet as it is. An entry whose new name is taken keeps its own."""
    sides = []
    for own, theirs in (one, other), (other, one):
        named: dict[str, Entry] = {}
        for name, entry in own.items():
            new = name if name in theirs else selection.renamed(name)
            named[name if new in own or new in named else new] = entry
        sides.append(named)
    return sides
