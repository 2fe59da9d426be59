"""Putting the tensors of two sides side by side: by name, through ties, and by value."""

from typing import NamedTuple

from akg_compare.errors import OptionError
from akg_compare.verify.formats.derived import is_of_gguf, with_axes_of
from akg_compare.verify.formats.tensors import FileTensor
from akg_compare.verify.models.containers import MISSING, LeafPair, leaf_pairs
from akg_compare.verify.models.leaves import shape_of, transpose_to, transposed_shapes
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import Match
from akg_compare.verify.models.selection import Named, NameFilter, matches
from akg_compare.verify.models.sides import Opened
from akg_compare.verify.tensors.operands import tensor

# The tied names that no name has called for, each with its stored name and tensor.
Spares = dict[str, tuple[str, Leaf]]


class Pairing(NamedTuple):
    """The pairs, in the expected side's order, and how those without a common name were found."""

    pairs: list[LeafPair]
    tied: dict[str, str]
    matched: list[Match]
    passed_over: dict[str, str]
    # How many of the matched a graph decided, and the rows whose place or orientation is a guess.
    wired: int = 0
    unchecked: tuple[str, ...] = ()


def pair_up(actual: Opened, expected: Opened, selection: NameFilter) -> Pairing:
    """Return the selected tensors side by side."""
    sides = actual, expected
    named = [selection.rename_all(side.leaves(), side.title) for side in sides]
    left_out: dict[str, str] = {}
    if actual.listing.is_export != expected.listing.is_export:
        from akg_compare.verify.models.exports import lined_up

        step = 1 if actual.listing.is_export else -1
        export, source, left_out = lined_up(*named[::step])
        named = [export, source][::step]
    tied: dict[str, str] = {}
    for side, own, theirs in zip(sides, named, named[::-1], strict=True):
        # A tied name is compared if the other side has it.
        needed = {n: m for n, m in _unstored(side, own, selection).items() if n in theirs}
        own.update({name: own[target] for name, target in needed.items()})
        tied |= needed
    files = sum(side.files is not None for side in sides)
    # The columns of a frame have no names until it is paired, so two containers are selected after.
    left, right = (selection.select(each) if files else each for each in named)
    one = _name_bare(left, right)
    other = _name_bare(right, dict(one.items()))
    pairs = [LeafPair(n, n, one.get(n, MISSING), other.get(n, MISSING)) for n in other | one]
    if selection.transpose:
        # Before a list of lists is walked, so that it is one tensor.
        pairs = [_transposed(pair, selection) for pair in pairs]
    pairs = [_aligned(pair) for pair in pairs] if files else pairs
    if files < 2:
        pairs = [leaves for pair in pairs for leaves in leaf_pairs(pair)]
    known = [name for own in named for name in own if name] if files else [n.name for n in pairs]
    selection.require_matches("include", known := [*filter(None, known)])
    if not files:
        pairs = [pair for pair in pairs if not pair.name or selection.wants(pair.name)]
    if known and not (pairs and ((left and right) or (left.keys() | right.keys()) - {None})):
        raise OptionError(f"{selection.spelled('exclude')} leaves no tensor to compare; narrow it")
    passed_over = _renamed([side.listing.passed_over for side in sides], selection)
    passed_over |= {name: kind for name, kind in left_out.items() if selection.wants(name)}
    optional = _renamed([side.listing.optional for side in sides], selection)
    lone = (pair.name for pair in pairs if pair.is_lone)
    # Where both sides have entries of a kind, one that a side lacks is missing.
    shared = {*actual.listing.optional.values()} & {*expected.listing.optional.values()}
    dropped = {n: optional[n] for n in lone if n in optional and optional[n] not in shared}
    pairs = [pair for pair in pairs if pair.name not in dropped]
    if not pairs:
        raise OptionError("actual and expected hold nothing to compare; pass their tensors")
    if selection.transpose:
        selection.require_matches("transpose", [n.name for n in pairs if n.actual is not MISSING])
    tied = {name: target for name, target in tied.items() if selection.wants(name)}
    found = Pairing(pairs, tied, [], passed_over | dropped)
    spares = [
        {n: (m, own[m]) for n, m in _unstored(side, own, selection).items() if selection.wants(n)}
        for side, own in zip(sides, named, strict=True)
    ]
    if any(side.listing.uses for side in sides):
        found = _by_graph(found, sides, named, spares, selection)
    if selection.match_values:
        found = _by_value(found, [{}, {}])
        spares = [{n: own[n] for n in own if n not in found.tied} for own in spares]
        found = _by_value(found, spares) if any(spares) else found
    return found


def _renamed(notes: list[dict[str, str]], selection: NameFilter) -> dict[str, str]:
    renamed = ((selection.renamed(name), kind) for own in notes for name, kind in own.items())
    return {name: kind for name, kind in renamed if selection.wants(name)}


def _unstored(side: Opened, own: Named, selection: NameFilter) -> dict[str, str]:
    """Return the names that a side ties to a tensor that it has, each with that tensor's name."""
    aliases = {selection.renamed(n): selection.renamed(m) for n, m in side.listing.aliases.items()}
    return {n: m for n, m in aliases.items() if n not in own and m in own}


def _name_bare(tensors: Named, others: Named) -> dict[str, Leaf]:
    """Give a tensor without a name that of the other side's only tensor, or else its file's."""
    only_other = next(iter(others)) if len(others) == 1 else None
    named = {}
    for name, leaf in tensors.items():
        if name is None:
            stem = leaf.source.path.stem if isinstance(leaf, FileTensor) else ""
            name = stem if only_other is None else only_other
        named[name] = leaf
    return named


def _aligned(pair: LeafPair) -> LeafPair:
    if is_of_gguf(pair.actual) and pair.expected is not MISSING:
        return pair._replace(actual=with_axes_of(pair.actual, shape_of(pair.expected)))
    if is_of_gguf(pair.expected) and pair.actual is not MISSING:
        return pair._replace(expected=with_axes_of(pair.expected, shape_of(pair.actual)))
    return pair


def _transposed(pair: LeafPair, selection: NameFilter) -> LeafPair:
    if not (matches(pair.name, selection.transpose) and selection.wants(pair.name)):
        return pair
    actual = (
        tensor(pair.actual, pair.name) if isinstance(pair.actual, list | tuple) else pair.actual
    )
    if len(shape_of(actual) or ()) > 1 and not transposed_shapes(actual):
        cause = f"{selection.spelled('transpose')} matches {pair.name!r}, which has no arithmetic"
        raise OptionError(f"{cause} here, or is a frame; narrow the glob")
    return pair._replace(actual=transpose_to(actual, shape_of(pair.expected)))


def _by_graph(
    so_far: Pairing,
    sides: tuple[Opened, Opened],
    named: list[Named],
    spares: list[Spares],
    selection: NameFilter,
) -> Pairing:
    """Give each parameter the tensor that its module takes in the graph, whatever its name."""
    from akg_compare.verify.models.wiring import claims, renamed_uses

    # In each pair below, the side with the graph comes first.
    step = 1 if sides[0].listing.uses else -1
    ties = spares[::step][1]
    own, other = ({n: leaf for n, leaf in each.items() if n} for each in named[::step])
    other |= {name: leaf for name, (_, leaf) in ties.items()}
    shapes = [{n: s for n in each if (s := shape_of(each[n])) is not None} for each in (own, other)]
    uses = [renamed_uses(side.listing.uses, selection.renamed) for side in sides[::step]]
    found = claims(uses[0], shapes[0], uses[1], shapes[1])
    found = [n for n in found if selection.match_values or n.own in other]
    placed = {claim.own for claim in found}
    # These names keep their rows: tensors that the graph does not move, and the first claim.
    taken = (own.keys() - placed) | {n.other for n in found if own.get(n.other) is own[n.own]}
    kept = {n.name: n for n in so_far.pairs if n.name not in placed or n.name in other}
    matched, unchecked, tied = [], [], dict[str, str]()
    for source, target, is_transposed, is_sure in found:
        is_met = own.get(target) is own[source]
        is_given = target in own and matches(target, selection.transpose)
        if not selection.wants(target) or selection.excludes(source) or (is_met and is_given):
            continue
        name = target if is_met or target not in taken else f"{source} as {target}"
        taken.add(target)
        unchecked += [name] * (not is_sure)
        if is_transposed or not is_met:
            leaf = transpose_to(own[source], shapes[1][target]) if is_transposed else own[source]
            kept[name] = LeafPair(name, name, *(leaf, other[target])[::step])
            actual, expected = (source, target)[::step]
            matched.append(Match(actual, expected, is_transposed))
            tied |= {target: ties[target][0]} if target in ties else {}
    return so_far._replace(
        pairs=[*kept.values()],
        tied=so_far.tied | tied,
        matched=matched,
        wired=len(matched),
        unchecked=tuple(unchecked),
    )


def _by_value(so_far: Pairing, spares: list[Spares]) -> Pairing:
    from akg_compare.verify.models.matching import interchangeable, match

    left = {pair.name: pair.actual for pair in so_far.pairs if pair.expected is MISSING}
    right = {pair.name: pair.expected for pair in so_far.pairs if pair.actual is MISSING}
    one, other = ({name: leaf for name, (_, leaf) in own.items()} for own in spares)
    found = {made.expected: (made, leaf) for made, leaf in match(left | one, right)}
    taken = {made.actual for made, _ in found.values()}
    rest = {name: leaf for name, leaf in left.items() if name not in taken}
    found |= {made.expected: (made, leaf) for made, leaf in match(rest, other)}
    taken = {made.actual for made, _ in found.values()}
    kept = [pair for pair in so_far.pairs if pair.name not in taken or pair.name not in left]
    kept += [LeafPair(name, name, MISSING, other[name]) for name in other if name in found]
    pairs = [n._replace(actual=found[n.name][1]) if n.name in found else n for n in kept]
    tied = {name: spares[0][name][0] for name in one if name in taken}
    tied |= {name: spares[1][name][0] for name in other if name in found}
    matched = [found[pair.name][0] for pair in pairs if pair.name in found]
    guessed = interchangeable({n: shape_of(leaf) or () for n, (_, leaf) in found.items()})
    return so_far._replace(
        pairs=pairs,
        tied=so_far.tied | tied,
        matched=so_far.matched + matched,
        unchecked=(*so_far.unchecked, *(n.name for n in pairs if n.name in guessed)),
    )
