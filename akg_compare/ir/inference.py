"""The shapes of a program's terms, and which axes of the arguments feed each axis of a result."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import cast

from akg_compare.errors import ShapeError, UndeterminedError
from akg_compare.ir.nodes import Node, Nodes, post_order
from akg_compare.ir.ops import SHAPING, Op, Reduce
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.ir.shapes import sizes, views
from akg_compare.ir.shapes.axes import Inferred
from akg_compare.ir.shapes.dims import Dim, Shape, Size, dim, same_size, symbols_in
from akg_compare.ir.shapes.piecewise import shortest
from akg_compare.ir.shapes.rules import broadcast, feeding_axes, surviving_axes
from akg_compare.ir.shapes.spec import Spec

Shapes = dict[int, Shape]
# An argument's position and one of its axes.
Axis = tuple[int, int]
# The arguments' axes that an axis is computed from, or None if it cannot be sliced through to them.
Feeders = frozenset[Axis] | None
# A trace replaces a symbolic size whose text is longer than this by its value.
_LONG = 300


def inferred(program: Program, inputs: Sequence[Spec | complex]) -> list[Inferred]:
    """Return the spec of each of a program's results."""
    terms, shapes = resolve(program, [getattr(each, "shape", ()) for each in inputs])
    # Terms that take the value of an argument's size see every part of that axis.
    named = " ".join(repr(term.detail) for term in program.terms if term.op in SHAPING)
    measured = {(int(at), int(axis)) for at, axis in re.findall(r"argument(\d+)_(\d+)", named)}
    found = ((at, _sources(terms, shapes, at, {*measured})) for at in program.results)
    return [Inferred(shapes[at], terms[at].dtype, inputs, sources) for at, sources in found]


def resolve(program: Program, argument_shapes: Sequence[Shape]) -> tuple[list[Term], Shapes]:
    """Return the terms, with sizes put in and `array_equal`'s tests decided, and their shapes."""
    terms, found = list(program.terms), _Shapes(program, argument_shapes)
    clashes: dict[int, str] = {}
    given = sizes.of_arguments(argument_shapes)
    for position, term in enumerate(program.terms):
        op, operands, dtype, _ = term
        needs = operands[1:] if op is Op.IF_SAME_SHAPE else operands
        if clash := next((clashes[each] for each in needs if each in clashes), None):
            clashes[position] = clash
        elif op is Op.IF_SAME_SHAPE:
            is_same = _same_shape(*(found.shapes[each] for each in needs))
            terms[position] = terms[operands[0]] if is_same else Term(Op.LITERAL, (), dtype, 0)
            found.shapes[position] = ()
        else:
            # A clash may be no error: `array_equal` answers False without its elements.
            try:
                if op in SHAPING:
                    terms[position] = term._replace(detail=sizes.substituted(term.detail, given))
                found.shapes[position] = found.of(terms[position])
            except ShapeError as error:
                clashes[position] = str(error)
    for position in program.results:
        if position in clashes:
            raise ShapeError(clashes[position])
    return terms, found.shapes


def relations(term: Term, shapes: Shapes) -> list[tuple[Size, Size]]:
    """Return the pairs of sizes in a MASKED term of which the first must be 1 or the second."""
    values, mask = (shapes[each] for each in term.operands)
    if term.detail != "mask":
        return [*zip(mask[::-1], values[::-1], strict=False)]
    return [*zip(mask, values, strict=False), *zip(values, mask, strict=False)]


def mapped(term: Term, shapes: Shapes) -> views.Mapped:
    """Return what a VIEW term sees of its operand, or the part that a PATCHED term replaces."""
    assert isinstance(term.detail, views.Viewing)
    return _seen(term.detail, shapes[term.operands[0]])


@functools.lru_cache(maxsize=1024, typed=True)
def _seen(viewing: views.Viewing, source: Shape) -> views.Mapped:
    return viewing.of(source)


def conditions(term: Term, shapes: Shapes) -> tuple[views.Condition, ...]:
    """Return what a term needs of symbolic sizes. Fixed ones that fail raise."""
    if term.op in (Op.VIEW, Op.PATCHED):
        return mapped(term, shapes).conditions
    if term.op is Op.JOINED:
        return views.joined([shapes[each] for each in term.operands], term.place)[1]
    shape = cast("Shape", term.detail) if term.op is Op.BLANK else ()
    error = ShapeError(f"the shape {shape} has a negative size; give sizes of 0 or more")
    return sum((views.required(sizes.larger(sizes.minus(0, n), 0), error) for n in shape), ())


class NodeShapes:
    """Works out the shapes of nodes, as a trace asks for them. The arguments may grow.

    A size that has grown long is replaced by what `pin` gives for it: its value, if that is known.
    """

    def __init__(
        self, arguments: Sequence[Shape], names: Sequence[str], pin: Callable[..., Size]
    ) -> None:
        self._terms: list[Term] = []
        self._pin = pin
        # Unlike a finished program's, these terms and names grow.
        growing = Program(cast("tuple[Term]", self._terms), (), (), cast("tuple[str]", names))
        self._found = _Shapes(growing, arguments)
        self._positions: dict[Node, int] = {}

    def of(self, root: Node) -> Shape:
        for node, needs in post_order(root, _shaping_operands, self._positions):
            term = Term(node.op, tuple(self._positions[each] for each in needs), "", node.detail)
            shape = (self._pin(n) if len(str(n)) > _LONG else n for n in self._found.of(term))
            self.note(node, tuple(shape), term)
        return self._found.shapes[self._positions[root]]

    def note(self, node: Node, shape: Shape, term: Term = Term(Op.LITERAL, (), "")) -> None:  # noqa: B008
        """Take a node's shape as known."""
        self._positions[node], self._found.shapes[len(self._terms)] = len(self._terms), shape
        self._terms.append(term)


def _shaping_operands(node: Node) -> Nodes:
    return () if node.op is Op.IF_SAME_SHAPE else node.operands


class _Shapes:
    """Works out each term's shape. A length that the data decides is a new symbol."""

    def __init__(self, program: Program, arguments: Sequence[Shape]) -> None:
        self._program, self._arguments = program, arguments
        self.shapes: Shapes = {}
        self._lengths: dict[int, Dim] = {}

    def of(self, term: Term) -> Shape:
        op, operands, _, detail = term
        shapes = [self.shapes[each] for each in operands]
        if op is Op.ARGUMENT:
            return tuple(self._arguments[term.place])
        if isinstance(detail, Reduce):
            return self._reduced(operands, detail)
        if op in SHAPING:
            return broadcast([self._shaped(term)], ["a step's result"])
        if op is Op.RANGE:
            return ((math.prod(*shapes) + term.place - 1) // term.place if shapes else term.place,)
        if op in (Op.EXPAND, Op.TABLE):
            return (*shapes[0], *[1] * term.place) if op is Op.EXPAND else ()
        if op is Op.MASKED:
            self._check_mask(term)
            return shapes[0]
        try:
            return tuple(map(shortest, broadcast(shapes, [""] * len(shapes))))
        except ShapeError:
            return broadcast(shapes, [self._program.describe(each) for each in operands])

    def _shaped(self, term: Term) -> Shape:
        shapes = [self.shapes[each] for each in term.operands]
        if term.op is Op.JOINED:
            return views.joined(shapes, term.place)[0]
        if not shapes:
            conditions(term, self.shapes)
            return tuple(sizes.larger(n, 0) for n in term.detail) if term.op is Op.BLANK else ()  # type: ignore[union-attr, arg-type]
        part = mapped(term, self.shapes).shape
        if term.op is Op.VIEW:
            return part
        pairs = zip(shapes[1][::-1], part[::-1], strict=False)
        if any(Dim not in map(type, pair) and pair[0] not in (1, pair[1]) for pair in pairs):
            cause = f"a value of shape {shapes[1]} is assigned to a part of shape {part}"
            raise ShapeError(f"{cause}; give it a shape that broadcasts to that one")
        return shapes[0]

    def _reduced(self, operands: tuple[int, ...], reduce: Reduce) -> Shape:
        (source, *length), (name, axes, keepdims) = operands, reduce
        row, shape = REDUCTIONS[name], self.shapes[source]
        if row.needs_elements and any(same_size(shape[axis], 0) for axis in axes):
            raise ShapeError(
                f"{self._program.describe(source)} has shape {shape}, so there is no element to be "
                "the highest, the lowest or a quantile; check for that, or for max and min give an "
                "initial="
            )
        if length and row.form.updates:
            return self.shapes[length[0]]
        if length and (given := self._program.terms[length[0]]).op is Op.SIZE:
            known = sizes.substituted(given.detail, sizes.of_arguments(self._arguments))
            return (sizes.larger(known, 0),)
        if length and length[0] not in self._lengths:
            taken = symbols_in(itertools.chain(*self._arguments, self._lengths.values()))
            stem = "selected" if row.form is Form.SELECTION else "bins"
            names = (f"{stem}{n if n > 1 else ''}" for n in itertools.count(1))
            self._lengths[length[0]] = dim(next(each for each in names if each not in taken))
        result = row.shape(shape, axes, keepdims, *(self._lengths[each] for each in length))
        return broadcast([result], ["the result"])

    def _check_mask(self, term: Term) -> None:
        values, mask = (self.shapes[each] for each in term.operands)
        fixed = (pair for pair in relations(term, self.shapes) if Dim not in map(type, pair))
        if len(mask) <= len(values) and all(own in (1, full) for own, full in fixed):
            return
        of_values, of_mask = (self._program.describe(each) for each in term.operands)
        named = of_mask if of_mask in ("mask", "where") else f"the mask from {of_mask}"
        fix = "give it the sizes of the leading axes, one for each row"
        if term.detail == "where":
            fix = "give where= a shape that broadcasts to that one"
        if term.detail == "value":
            named, fix = f"the value from {of_mask}", "give it a shape that broadcasts to that one"
        raise ShapeError(f"{named} has shape {mask}, but {of_values} has shape {values}; {fix}")


def _same_shape(left: Shape, right: Shape) -> bool:
    if len(left) != len(right):
        return False
    unlike = [pair for pair in zip(left, right, strict=True) if not same_size(*pair)]
    if unlike and all(isinstance(one, Dim) or isinstance(other, Dim) for one, other in unlike):
        raise UndeterminedError(
            f"array_equal of shapes {left} and {right} depends on whether they are equal; give "
            "both operands the same sizes, or compare selections after the call"
        )
    return not unlike


def _sources(
    terms: Sequence[Term], shapes: Shapes, result: int, consumed: set[Axis]
) -> list[list[Axis] | None]:
    found: dict[int, list[Feeders]] = {}
    for position in reachable(terms, [result]):
        term, rank = terms[position], len(shapes[position])
        if term.op is Op.ARGUMENT:
            found[position] = [frozenset({(term.place, axis)}) for axis in range(rank)]
        elif isinstance(term.detail, Reduce):
            own, (name, axes, keepdims) = found[term.operands[0]], term.detail
            consumed.update(*(own[axis] or () for axis in axes))
            consumed.update(*(axis or () for each in term.operands[1:] for axis in found[each]))
            surviving = surviving_axes(len(own), axes, keepdims)
            kept = (frozenset() if axis in axes else own[axis] for axis in surviving)
            is_totals = REDUCTIONS[name].form.keeps_axes
            found[position] = list(kept) if is_totals else [None] * rank
            if REDUCTIONS[name].form is Form.SELECTION:
                found[position][1:] = own[len(axes) :]
        elif term.op is Op.VIEW:
            found[position] = _seen_through(mapped(term, shapes), found[term.operands[0]], consumed)
        elif term.op in (Op.TABLE, Op.RANGE, *SHAPING):
            consumed.update(*(axis or () for each in term.operands for axis in found[each]))
            found[position] = [None] * rank
        elif term.op in (Op.EXPAND, Op.MASKED):
            own = found[term.operands[0]]
            found[position] = own + [frozenset()] * (rank - len(own))
        else:
            fed = (
                [frozenset() if a is None else own[a] for a in feeding_axes(len(own), rank)]
                for own in map(found.__getitem__, term.operands)
            )
            found[position] = [_union(several) for several in zip(*fed, strict=True)]
    every = [pair for feeders in found[result] for pair in feeders or ()]
    tangled = consumed | {pair for pair in every if every.count(pair) > 1}
    return [sorted(each) if each and not each & tangled else None for each in found[result]]


def _seen_through(view: views.Mapped, own: list[Feeders], consumed: set[Axis]) -> list[Feeders]:
    """Slicing passes only the axes that a view keeps whole."""
    found: list[Feeders] = [frozenset() if same_size(n, 1) else None for n in view.shape]
    for index, feeders in zip(view.source, own, strict=True):
        axis = index.moves[0][0] if index.moves else None
        if axis is not None and str(index) == str(views.along(axis, view.shape[axis])):
            found[axis] = feeders
        else:
            consumed.update(feeders or ())
    return found


def _union(several: Sequence[Feeders]) -> Feeders:
    return None if None in several else frozenset().union(*filter(None, several))
