"""Rewrites a program's terms for a GPU, where a pass costs a launch and a read costs a wait."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from akg_compare.ir.lookups import GUESSED_BINS, LISTED_VALUES
from akg_compare.ir.ops import Listed, Op, Reduce
from akg_compare.ir.program import Program, Term, reachable

_OPS = [*Op]
_PRIMITIVES = {Op.LITERAL, *_OPS[_OPS.index(Op.LESS) : _OPS.index(Op.SELECT) + 1]}
# A lookup repeats the terms that give a listed value its key, so they must be few.
_MOST_KEY_TERMS = 100


class Sweep(NamedTuple):
    """A pass that only some reductions share, named by a term. It runs on more than `skipped`."""

    term: int
    skipped: int = 0


class Rewriting:
    """A program in which a rule may put several terms in the place of one.

    `tables` are the arguments that a lookup can read whole, where they lie.
    """

    def __init__(self, program: Program, tables: Collection[int], on_gpu: bool) -> None:
        self.terms: list[Term] = []
        # For each term, the position of the one that it came from.
        self.origins: list[int] = []
        self.sweeps: dict[int, Sweep] = {}
        self.tables, self.program = tables, program
        if not on_gpu:
            self.origins += range(len(program.terms))
            return
        moved: list[int] = []
        for term in program.terms:
            term = term._replace(operands=tuple(moved[each] for each in term.operands))
            name = term.detail.name if isinstance(term.detail, Reduce) else term.detail
            rule = _RULES.get(name) if term.op in (Op.REDUCE, Op.LOOKUP) else None
            moved.append(rule(self, term) if rule else self.add(term))
            self.origins += [len(moved) - 1] * (len(self.terms) - len(self.origins))
        results, faults = (tuple(moved[n] for n in each) for each in program[1:3])
        self.program = program._replace(terms=tuple(self.terms), results=results, faults=faults)

    def add(self, term: Term, *operands: int) -> int:
        """Return the position of a new term, which is given these operands if there are any."""
        self.terms.append(term._replace(operands=operands or term.operands))
        return len(self.terms) - 1

    def table(self, position: int) -> int:
        return self.add(Term(Op.TABLE, (position,), self.terms[position].dtype))


def _count_on_a_guess(new: Rewriting, bins: Term) -> int:
    """Count in the pass that finds the length. If the guess was enough, the counts are copied."""
    index, length = bins.operands
    if new.terms[length].op is Op.SIZE:
        return new.add(bins)
    counted = new.add(bins, index, new.add(Term(Op.SIZE, (), "int64", GUESSED_BINS)))
    for position in set(reachable(new.terms, [length])).difference(reachable(new.terms, [index])):
        detail = new.terms[position].detail
        if isinstance(detail, Reduce) and detail.name in ("_lowest", "_highest"):
            new.sweeps[position] = Sweep(counted)
    new.sweeps[counted] = Sweep(counted)
    pair = Term(Op.TUPLE, (index, new.table(counted)), new.terms[index].dtype)
    return new.add(bins, new.add(pair), length)


def _listed(new: Rewriting, members: Term) -> tuple[int, Listed] | None:
    """Return the one argument that a set's keys come from, and the steps from there."""
    kept = reachable(new.terms, members.operands[:2])
    source, *others = [each for each in kept if new.terms[each].op not in _PRIMITIVES] or kept
    if others or len(kept) > _MOST_KEY_TERMS:
        return None
    if new.terms[source].op is not Op.ARGUMENT or new.terms[source].place not in new.tables:
        return None
    own = [*(new.terms[each] for each in kept), members._replace(operands=members.operands[:2])]
    return source, Listed(tuple(n._replace(operands=(*map(kept.index, n.operands),)) for n in own))


def _skip_a_small_set(new: Rewriting, words: Term) -> int:
    members = new.terms[words.operands[0]]
    if not _listed(new, members):
        return new.add(words)
    # Copies, since other terms may need the bounds of a few values too.
    bounds = [new.add(new.terms[each]) for each in members.operands[3:]]
    made = new.add(words, new.add(members, *members.operands[:3], *bounds))
    new.sweeps |= dict.fromkeys([*bounds, made], Sweep(made, LISTED_VALUES))
    return made


def _compare_with_few(new: Rewriting, lookup: Term) -> int:
    words = new.terms[new.terms[lookup.operands[0]].operands[0]]
    if words.op is not Op.REDUCE or not (found := _listed(new, new.terms[words.operands[0]])):
        return new.add(lookup)
    return new.add(lookup._replace(detail=found[1]), *lookup.operands, new.table(found[0]))


def _bisect(new: Rewriting, search: Term) -> int:
    return new.add(search._replace(detail=str(search.detail).replace("search", "bisect")))


# By the name of a reduction or a lookup. Each adds terms, and returns the one that stands for it.
_RULES: dict[object, Callable[[Rewriting, Term], int]] = {
    "_bins": _count_on_a_guess,
    "_set": _skip_a_small_set,
    "is_member": _compare_with_few,
    "search_left": _bisect,
    "search_right": _bisect,
}
