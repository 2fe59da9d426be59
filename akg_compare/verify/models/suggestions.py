"""Which option would make the names or the shapes of two sides meet."""

import functools
import itertools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from glob import escape

from akg_compare.verify.formats.tensors import MappedTensor
from akg_compare.verify.models.containers import MISSING, LeafPair
from akg_compare.verify.models.leaves import shape_of, transposed_shapes
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import Row
from akg_compare.verify.models.selection import NameFilter
from akg_compare.verify.models.sides import Opened

_WORD = re.compile(r"[^./]+")
_PREFIX_WORDS, _CANDIDATES, _MOST_STEPS, _MOST_GLOBS = 4, 3, 3, 8

_UNLIKE = 0.5

Names = Collection[str]
# An option, its values, and what they do to a name.
Step = tuple[str, Sequence[str], Callable[[str], str]]


def for_all(
    pairs: Sequence[LeafPair], rows: Sequence[Row], sides: Sequence[Opened], selection: NameFilter
) -> list[str]:
    """Return each hint, as a clause."""
    hints = []
    if not selection.dequantize and any(_lacks_scales(side, rows, selection) for side in sides):
        fix = _flag(selection, "dequantize")
        hints.append(f"weights are compared without their scales, so try {fix}")
    if options := _for_shapes(pairs, rows, selection):
        hints.append(f"to line the values up, try {options}")
    if all(row.report is not None for row in rows):
        return hints
    if texts := _failing_texts(rows, sides, selection):
        fix = _spelled(selection, "exclude", texts[:_MOST_GLOBS])
        hints.append(f"text beside the tensors is compared too; to leave it out, give {fix}")
    if options := for_names(pairs, selection):
        hints.append(f"to make the names meet, try {options}")
    for name, target in itertools.islice(_ties(pairs).items(), _MOST_GLOBS):
        fix = _spelled(selection, "exclude", [name])
        hints.append(f"{name} shares its storage with {target}, so if they are tied, try {fix}")
    return hints


def for_names(pairs: Sequence[LeafPair], selection: NameFilter) -> str:
    """Return the options to try on the names that are left over, if any would help."""
    left = {pair.name: pair.actual for pair in pairs if pair.expected is MISSING}
    right = {pair.name: pair.expected for pair in pairs if pair.actual is MISSING}
    if not (left and right):
        return ""
    shared = [pair.name for pair in pairs if pair.name not in left and pair.name not in right]
    steps: list[Step] = []
    for find in (_prefixes,) * _MOST_STEPS + (_substitutions,) * _MOST_STEPS:
        gains = [(_gain(step[2], left, right, shared), step) for step in find(left, right)]
        gain, best = max(gains, key=lambda each: each[0], default=(0, None))
        if best and gain:
            steps.append(best)
            left, right = ({best[2](n): leaf for n, leaf in own.items()} for own in (left, right))
            met = left.keys() & right.keys()
            shared = [*map(best[2], shared), *met]
            left, right = ({n: own[n] for n in own if n not in met} for own in (left, right))
    if selection.rename:
        # Prefixes are stripped first, and these are of the names once they are renamed.
        steps = [
            ("rename", [f"^{re.escape(n)}=" for n in own], act)
            if name != "rename"
            else (name, own, act)
            for name, own, act in steps
        ]
    values = {option: [v for n in steps if n[0] == option for v in n[1]] for option, *_ in steps}
    options = [_spelled(selection, *each) for each in values.items()]
    shapes = set(map(shape_of, right.values())) - {None}
    if not selection.match_values and any(
        shapes & {shape_of(n), *transposed_shapes(n)} for n in left.values()
    ):
        options.append(_flag(selection, "match_values"))
    return (" " if selection.is_command else ", ").join(options)


def _failing_texts(
    rows: Sequence[Row], sides: Sequence[Opened], selection: NameFilter
) -> list[str]:
    """Return globs for the texts of a file that fail, if no other row does."""
    texts = {selection.renamed(name) for side in sides for name in side.listing.texts}
    failing = [row.name for row in rows if not row.ok]
    return [*map(escape, failing)] if texts.issuperset(failing) else []


def _lacks_scales(side: Opened, rows: Sequence[Row], selection: NameFilter) -> bool:
    """Say whether a side has scales that were neither applied nor compared."""
    # Keras numbers its variables. The test spares most comparisons the import.
    is_likely = any("scale" in n or "vars/" in n for n in side.listing.tensors if n)
    if not side.files or not (is_likely or side.listing.scalings):
        return False
    from akg_compare.verify.formats.quantised.scaled import scales_in

    compared = {row.name for row in rows if row.report is not None}
    return not compared.issuperset(map(selection.renamed, scales_in(side.listing)))


def _for_shapes(pairs: Sequence[LeafPair], rows: Sequence[Row], selection: NameFilter) -> str:
    """Return the option that transposes the tensors whose shapes or values would then meet."""
    needs: dict[str, bool] = {}
    for pair, row in zip(pairs, rows, strict=True):
        # A square weight that is the wrong way round has nothing in common with the other.
        is_unlike = row.report is not None and not row.ok and abs(row.report.cosine) < _UNLIKE
        if (row.status == "shape" or is_unlike) and shape_of(pair.expected) in transposed_shapes(
            pair.actual
        ):
            glob = re.sub(r"[0-9]+(?=[./])|[\[\]?]", "*", pair.name) or "*"
            if glob not in needs and len(needs) < _MOST_GLOBS * 4:
                needs[glob] = not is_unlike or _is_transposed(pair)
    globs = [glob for glob, is_needed in needs.items() if is_needed]
    return _spelled(selection, "transpose", globs[:_MOST_GLOBS]) if globs else ""


def _is_transposed(pair: LeafPair) -> bool:
    from akg_compare.verify.models.matching import match

    return any(made.transposed for made, _ in match({"": pair.actual}, {"": pair.expected}))


def _ties(pairs: Sequence[LeafPair]) -> dict[str, str]:
    """Return the names on one side alone whose storage is that of a name on both."""
    found: dict[str, str] = {}
    for own, other in ("actual", "expected"), ("expected", "actual"):
        mapped = [pair for pair in pairs if type(getattr(pair, own)) is MappedTensor]
        if lone := [pair for pair in mapped if getattr(pair, other) is MISSING]:
            met = {getattr(n, own): n.name for n in mapped if getattr(n, other) is not MISSING}
            shared = (n for n in lone if getattr(n, own) in met and getattr(n, own).layout.extent)
            found |= {pair.name: met[getattr(pair, own)] for pair in shared}
    return found


def _flag(selection: NameFilter, option: str) -> str:
    return selection.spelled(option) + "True" * (not selection.is_command)


def _spelled(selection: NameFilter, option: str, values: list[str]) -> str:
    if selection.is_command:
        return " ".join(f"{selection.spelled(option)} {shlex.quote(each)}" for each in values)
    given = dict(n.rsplit("=", 1) for n in values) if option == "rename" else values
    return f"{option}={given!r}"


def _gain(change: Callable[[str], str], left: Names, right: Names, shared: Names) -> int:
    """Count the names that would meet. A change that gives one side a name twice gains nothing."""
    kept, one, other = ({*map(change, names)} for names in (shared, left, right))
    is_apart = all(len(n | kept) == len(m) + len(shared) for n, m in ((one, left), (other, right)))
    return len(one & other) if is_apart else 0


def _prefixes(left: Names, right: Names) -> Iterator[Step]:
    """Yield the commonest starts of the names whose rest ends a name on the other side."""
    starts = []
    for own, other in (left, right), (right, left):
        ends = {name[start:] for name in other for start in (0, *_starts(name))}
        found = (next((n[:at] for at in (0, *_starts(n)) if n[at:] in ends), "") for n in own)
        starts.append(["", *dict(Counter(filter(None, found)).most_common(_CANDIDATES))])
    for pair in itertools.product(*starts):
        if prefixes := sorted(filter(None, pair), key=len, reverse=True):
            yield "strip_prefix", prefixes, NameFilter(prefixes).renamed


def _starts(name: str) -> list[int]:
    return [word.start() for word in _WORD.finditer(name)][1 : 1 + _PREFIX_WORDS]


def _substitutions(left: Mapping[str, Leaf], right: Mapping[str, Leaf]) -> Iterator[Step]:
    """Yield the commonest swaps of one word between two names of one shape."""
    words: dict[object, list[str]] = defaultdict(list)
    for gap, word in _gaps(right):
        words[gap].append(word)
    swaps = Counter(
        (old, words[gap][0]) for gap, old in _gaps(left) if len(words.get(gap, ())) == 1
    )
    for (old, new), _ in swaps.most_common(_CANDIDATES):
        if old.isidentifier() and new.isidentifier():
            pattern = re.compile(rf"\b{old}\b")
            yield "rename", [f"{pattern.pattern}={new}"], functools.partial(pattern.sub, new)


def _gaps(tensors: Mapping[str, Leaf]) -> Iterator[tuple[object, str]]:
    for name, leaf in tensors.items():
        if len(words := [*_WORD.finditer(name)]) > 1:
            yield from (((name[: n.start()], name[n.end() :], shape_of(leaf)), n[0]) for n in words)
