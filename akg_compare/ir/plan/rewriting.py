"""Rewrites a program's terms for a target. On a GPU a pass costs a launch, and a length a wait."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir import inference, nodes, scans, scatters
from akg_compare.ir.lookups import GUESSED_BINS, LISTED_VALUES
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import FewValues, Op, Reduce
from akg_compare.ir.plan.expressions import append_node
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import IN_ORDER, reduction
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Shape
from akg_compare.ir.shapes.views import Reshaped

# A pass can be up to four times as large in another call of its family.
_SMALL = 2**31 // 4
_BOUNDS = "_lowest", "_highest"
_OPS = [*Op]
_PRIMITIVES = {Op.LITERAL, *_OPS[_OPS.index(Op.LESS) : _OPS.index(Op.SELECT) + 1]}
# A lookup repeats the terms that give a listed value its key, so they must be few.
_MOST_KEY_TERMS = 100
# Below this many elements, a CPU reads them again sooner than its tasks clear the guessed bins.
_GUESSED_FROM = 1 << 20


class SharedPass(NamedTuple):
    """A pass that only some reductions share, named by a term. It runs on more than `skipped`."""

    term: int
    skipped: int = 0


class Rewriting:
    """A program in which a rule may put several terms in the place of one.

    `tables` are the arguments that a lookup can read whole, where they lie.
    """

    def __init__(
        self, program: Program, arguments: Sequence[Shape], views: Sequence[View], on_gpu: bool
    ) -> None:
        self.on_gpu, self.terms = on_gpu, list[Term]()
        # For each term, the position of the one that it came from.
        self.origins: list[int] = []
        self.shared: dict[int, SharedPass] = {}
        # The elementwise terms that end scatters.
        self.stored: list[int] = []
        ranks = enumerate(map(len, arguments))
        self.tables = {n for n, rank in ranks if rank < 2 or (views and views[n].is_dense)}
        self.program, planned = program, [each.shape for each in views] or arguments
        self._shapes = functools.cache(lambda: inference.resolve(program, arguments)[1])
        self._planned = functools.cache(lambda: inference.resolve(program, planned)[1])
        self._positions: dict[Node, int] = {}
        rules = _RULES if on_gpu else _CPU_RULES
        if not (on_gpu or any(getattr(n.detail, "name", "") in rules for n in program.terms)):
            self.origins += range(len(program.terms))
            return
        moved: list[int] = []
        for term in program.terms:
            term = term._replace(operands=tuple(moved[each] for each in term.operands))
            name = term.detail.name if isinstance(term.detail, Reduce) else term.detail
            rule = rules.get(name if term.op in (Op.REDUCE, Op.LOOKUP) else term.op)
            moved.append(rule(self, term) if rule else self.add(term))
            self.origins += [len(moved) - 1] * (len(self.terms) - len(self.origins))
        if not program.writes_in_place:
            # Storing keeps a chain of scatters from outgrowing a kernel, and a write in place from
            # changing their tables. Here the last needs neither.
            del self.stored[-1:]
        results, faults = (tuple(moved[n] for n in each) for each in program[1:3])
        self.program = program._replace(terms=tuple(self.terms), results=results, faults=faults)

    def add(self, term: Term, *operands: int) -> int:
        """Return the position of a new term, which is given these operands if there are any."""
        self.terms.append(term._replace(operands=operands or term.operands))
        return len(self.terms) - 1

    def table(self, position: int) -> int:
        return self.add(Term(Op.TABLE, (position,), self.terms[position].dtype))

    def shape(self, position: int) -> Shape | None:
        """Return the shape of a term that stands for one of the program's, unless sizes clash."""
        return self._shapes().get(self.origins[position])

    def elements(self, position: int) -> float:
        """Return how many such a term has in the call that is planned, or NaN if it is unknown."""
        shape = self._planned().get(self.origins[position])
        count = None if shape is None else sizes.times(*shape)
        return count if isinstance(count, int) else math.nan

    def is_small(self, position: int) -> bool:
        """Say whether int32 can index such a term, in every call of the plan's family."""
        return self.elements(position) < _SMALL

    def node(self, position: int) -> Node:
        """Return such a term as a node, on which a rule can build others."""
        rank = len(self.shape(position) or ())
        node = Node(Op.ARGUMENT, (), self.terms[position].dtype, rank=rank)
        self._positions[node] = position
        return node

    def built(self, root: Node) -> int:
        """Add the terms of what was built on those nodes."""
        return append_node(self.terms, root, self._positions)

    def marks(self, mask: int) -> int:
        """Return the marks of a mask, which all its selections and running counts share."""
        whole = Reduce("_marks", tuple(range(self.node(mask).rank)), False)
        term = Term(Op.REDUCE, (mask,), "int64", whole)
        return self.terms.index(term) if term in self.terms else self.add(term)


def pruned(terms: Sequence[Term], roots: Sequence[int]) -> tuple[Term, ...]:
    """Return only the terms that `roots` are computed from, renumbered."""
    kept = {old: new for new, old in enumerate(reachable(terms, roots))}
    used = (terms[old] for old in kept)
    return tuple(term._replace(operands=tuple(kept[n] for n in term.operands)) for term in used)


def _marks_for_ranks(new: Rewriting, ranks: Term) -> int:
    """The pass that gives a mask's bits gives their running counts too."""
    bits, _ = new.terms[ranks.operands[0]].operands
    return new.terms[bits].operands[0]


def _select_by_marks(new: Rewriting, selection: Term) -> int:
    assert isinstance(selection.detail, Reduce)
    words, marks = selection.operands
    values, row, _, table = new.terms[words].operands
    compact = selection._replace(detail=selection.detail._replace(name="_compact"))
    return new.add(compact, new.add(new.terms[words], values, row, table), marks)


def _in_any_order(ufunc: str, new: Rewriting, ordered: Term) -> int:
    """Restate a scan or a scatter. The CPU runs a scatter one element after another."""
    words, *base = ordered.operands
    (values, target, source), shape = new.terms[words].operands, new.shape(words)
    if shape is None or (base and not new.on_gpu):
        return new.add(ordered)
    given, index = new.node(values), new.node(target)
    whole = given if str(new.shape(values)) == str(shape) else nodes.spread(given, index)
    if not base:
        op, operands, dtype, _ = new.terms[values]
        is_count = ufunc == "add" and op is Op.CAST and new.terms[operands[0]].dtype == "bool"
        is_count &= new.on_gpu
        if is_count and dtype in dtypes.INTEGERS and len(shape) == 1 and whole is given:
            pair = new.add(new.terms[words], target, new.table(new.marks(operands[0])))
            return new.add(ordered._replace(detail=Reduce("_running_count", (0,), False)), pair)
        axes = (scans.axis_of(new.terms, ordered),)
        way = "scan" if new.on_gpu else "chained"
        return new.built(reduction(f"_{ufunc}_{way}", whole, dtype, axes))
    if source == target:
        made = scatters.updated(ufunc, new.node(*base), index, given, sizes.times(*shape))
    else:
        flat = nodes.view(whole, Reshaped((-1,))) if whole.rank > 1 else whole
        places = "int32" if new.is_small(words) else "int64"
        made = scatters.assigned(new.node(*base), index, flat if given.rank else given, places)
    new.stored += [] if made.op is Op.REDUCE else [new.built(made)]
    return new.built(made)


def _narrow_a_scan(new: Rewriting, cast: Term) -> int:
    """A float scan can add in float64 by itself, and need not store what torch's rules widen."""
    scan = new.terms[cast.operands[0]]
    if isinstance(scan.detail, Reduce) and scan.detail.name in ("_add_scan", "_add_chained"):
        op, operands, wide, _ = new.terms[scan.operands[0]]
        is_widened = op is Op.CAST and wide in ("float32", "float64") and cast.dtype != "float64"
        if is_widened and new.terms[operands[0]].dtype == cast.dtype in dtypes.FLOATS:
            how = scan.detail._replace(name="_add_scan" if new.on_gpu else "_add_wide_chained")
            if new.on_gpu or wide == "float64":
                return new.add(scan._replace(dtype=cast.dtype, detail=how), *operands)
    return new.add(cast)


def _count_on_a_guess(new: Rewriting, bins: Term) -> int:
    """Count in the pass that finds the length. If the guess was enough, the counts are copied."""
    index, length = bins.operands
    later = set(reachable(new.terms, [length])).difference(reachable(new.terms, [index]))
    bounds = [n for n in later if getattr(new.terms[n].detail, "name", "") in _BOUNDS]
    is_worth = new.on_gpu or (bounds and new.elements(index) >= _GUESSED_FROM)
    if new.terms[length].op is Op.SIZE or not is_worth:
        return new.add(bins)
    counted = new.add(bins, index, new.add(Term(Op.SIZE, (), "int64", GUESSED_BINS)))
    new.shared |= dict.fromkeys([*bounds, counted], SharedPass(counted))
    pair = Term(Op.TUPLE, (index, new.table(counted)), new.terms[index].dtype)
    return new.add(bins, new.add(pair), length)


def _listed(new: Rewriting, members: Term) -> tuple[int, FewValues] | None:
    """Return the one argument that a set's keys come from, and the steps from there."""
    kept = reachable(new.terms, members.operands[:2])
    source, *others = [each for each in kept if new.terms[each].op not in _PRIMITIVES] or kept
    if others or len(kept) > _MOST_KEY_TERMS:
        return None
    if new.terms[source].op is not Op.ARGUMENT or new.terms[source].place not in new.tables:
        return None
    pair = members._replace(operands=members.operands[:2])
    return source, FewValues(pruned([*new.terms, pair], [len(new.terms)]))


def _skip_a_small_set(new: Rewriting, words: Term) -> int:
    members = new.terms[words.operands[0]]
    if not _listed(new, members):
        return new.add(words)
    # Copies, since other terms may need the bounds of a few values too.
    bounds = [new.add(new.terms[each]) for each in members.operands[3:]]
    made = new.add(words, new.add(members, *members.operands[:3], *bounds))
    new.shared |= dict.fromkeys([*bounds, made], SharedPass(made, LISTED_VALUES))
    return made


def _compare_with_few(new: Rewriting, lookup: Term) -> int:
    words = new.terms[new.terms[lookup.operands[0]].operands[0]]
    if words.op is not Op.REDUCE or not (found := _listed(new, new.terms[words.operands[0]])):
        return new.add(lookup)
    return new.add(lookup._replace(detail=found[1]), *lookup.operands, new.table(found[0]))


def _bisect(new: Rewriting, search: Term) -> int:
    return new.add(search._replace(detail=str(search.detail).replace("search", "bisect")))


# By op, or by a reduction's or a lookup's name. Each adds terms, and returns the one to use.
_RULES: dict[object, Callable[[Rewriting, Term], int]] = {
    "_bits": lambda new, bits: new.marks(*bits.operands),
    "_ranks": _marks_for_ranks,
    "_filter": _select_by_marks,
    Op.CAST: _narrow_a_scan,
    **{f"_{ufunc}_in_order": functools.partial(_in_any_order, ufunc) for ufunc in IN_ORDER},
    "_bins": _count_on_a_guess,
    "_set": _skip_a_small_set,
    "is_member": _compare_with_few,
    "search_left": _bisect,
    "search_right": _bisect,
}
_CPU_RULES = {n: rule for n, rule in _RULES.items() if str(n).endswith(("_in_order", "_bins"))}
_CPU_RULES[Op.CAST] = _narrow_a_scan
