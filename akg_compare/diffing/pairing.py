"""Putting the tensors of two sides side by side: by name, through ties, and by value."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from akg_compare.diffing.containers import MISSING, Leaves, leaf_pairs
from akg_compare.diffing.leaves import shape_of, turned
from akg_compare.diffing.outcome import Match
from akg_compare.diffing.selection import Named, Selection
from akg_compare.diffing.sides import Opened
from akg_compare.errors import OptionError
from akg_compare.formats.tensors import FileTensor


class Pairing(NamedTuple):
    """The pairs, in the expected side's order, and how those came about that names did not make."""

    pairs: list[Leaves]
    tied: dict[str, str]
    matched: list[Match]


def pair_up(actual: Opened, expected: Opened, selection: Selection) -> Pairing:
    """Return the selected tensors side by side."""
    sides = actual, expected
    named = [selection.rename_all(side.listing.tensors, side.title) for side in sides]
    tied = _tie(actual, named[0], named[1], selection)
    tied |= _tie(expected, named[1], named[0], selection)
    files = sum(side.files is not None for side in sides)
    # The columns of a frame have no names until it is paired, so two containers are selected after.
    left, right = (selection.select(each) if files else each for each in named)
    one = _name_bare(left, right)
    other = _name_bare(right, dict(one.items()))
    pairs = [Leaves(n, n, one.get(n, MISSING), other.get(n, MISSING)) for n in other | one]
    if files < 2:
        pairs = [leaves for pair in pairs for leaves in leaf_pairs(pair)]
    known = [name for own in named for name in own if name] if files else [n.name for n in pairs]
    selection.require_matches("include", known := [*filter(None, known)])
    if not files:
        pairs = [pair for pair in pairs if not pair.name or selection.wants(pair.name)]
    if known and not (pairs and ((left and right) or (left.keys() | right.keys()) - {None})):
        raise OptionError(f"{selection.spelled('exclude')} leaves no tensor to compare; narrow it")
    if not pairs:
        raise OptionError("actual and expected hold nothing to compare; pass their tensors")
    if selection.transpose:
        selection.require_matches("transpose", [n.name for n in pairs if n.actual is not MISSING])
        pairs = [_transposed(pair, selection) for pair in pairs]
    tied = {name: target for name, target in tied.items() if selection.wants(name)}
    return _by_value(pairs, tied) if selection.match_values else Pairing(pairs, tied, [])


def _tie(side: Opened, own: Named, other: Named, selection: Selection) -> dict[str, str]:
    """Give a side each name that its file says is tied to another, if the other side has it."""
    aliases = {selection.renamed(n): selection.renamed(m) for n, m in side.listing.aliases.items()}
    needed = {n: m for n, m in aliases.items() if n in other and n not in own and m in own}
    own.update({name: own[target] for name, target in needed.items()})
    return needed


def _name_bare(tensors: Named, others: Named) -> dict[str, Any]:
    """Give a tensor without a name that of the other side's only tensor, or else its file's."""
    only_other = next(iter(others)) if len(others) == 1 else None
    named = {}
    for name, tensor in tensors.items():
        if name is None:
            stem = tensor.source.path.stem if isinstance(tensor, FileTensor) else ""
            name = stem if only_other is None else only_other
        named[name] = tensor
    return named


def _transposed(pair: Leaves, selection: Selection) -> Leaves:
    if not any(fnmatchcase(pair.name, glob) for glob in selection.transpose):
        return pair
    return pair._replace(actual=turned(pair.actual, shape_of(pair.expected)))


def _by_value(pairs: list[Leaves], tied: dict[str, str]) -> Pairing:
    from akg_compare.diffing.matching import match

    left = {pair.name: pair.actual for pair in pairs if pair.expected is MISSING}
    right = {pair.name: pair.expected for pair in pairs if pair.actual is MISSING}
    found = {made.expected: (made, leaf) for made, leaf in match(left, right)}
    taken = {made.actual for made, _ in found.values()}
    kept = (pair for pair in pairs if pair.name not in taken)
    paired = [n._replace(actual=found[n.name][1]) if n.name in found else n for n in kept]
    return Pairing(paired, tied, [found[name][0] for name in right if name in found])
