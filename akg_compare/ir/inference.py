"""The shapes of a program's terms, and which axes of the arguments feed each axis of a result."""

from collections.abc import Sequence

from akg_compare.errors import ShapeError, UndeterminedError
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.shapes.axes import Inferred
from akg_compare.shapes.dims import Dim, Shape, same_size
from akg_compare.shapes.rules import broadcast, feeding_axes, surviving_axes
from akg_compare.shapes.spec import Spec

Shapes = dict[int, Shape]
# An argument's position and one of its axes.
Axis = tuple[int, int]
# None where slicing cannot pass.
Feeders = frozenset[Axis] | None


def inferred(program: Program, inputs: Sequence[Spec | complex]) -> list[Inferred]:
    """Return the spec of each of a program's results."""
    terms, shapes = resolve(program, [getattr(each, "shape", ()) for each in inputs])
    found = ((result, _sources(terms, shapes, result)) for result in program.results)
    return [Inferred(shapes[at], terms[at].dtype, inputs, sources) for at, sources in found]


def resolve(program: Program, argument_shapes: Sequence[Shape]) -> tuple[list[Term], Shapes]:
    """Return the terms with `array_equal`'s shape tests decided, and the shape of each term."""
    terms = list(program.terms)
    found: Shapes = {}
    clashes: dict[int, int] = {}
    for position, term in enumerate(program.terms):
        op, operands, dtype, detail = term
        needs = operands[1:] if op is Op.IF_SAME_SHAPE else operands
        clash = next((clashes[each] for each in needs if each in clashes), None)
        if clash is not None:
            clashes[position] = clash
        elif op is Op.ARGUMENT:
            found[position] = tuple(argument_shapes[term.place])
        elif op is Op.IF_SAME_SHAPE:
            is_same = _same_shape(*(found[each] for each in needs))
            terms[position] = terms[operands[0]] if is_same else Term(Op.LITERAL, (), dtype, 0)
            found[position] = ()
        elif isinstance(detail, Reduce):
            found[position] = REDUCTIONS[detail.name].shape(found[operands[0]], *detail[1:])
        else:
            # A clash may be no error: `array_equal` answers False without its elements.
            try:
                found[position] = broadcast([found[p] for p in operands], [""] * 3)
            except ShapeError:
                clashes[position] = position
    for position in program.results:
        if position in clashes:
            operands = terms[clashes[position]].operands
            broadcast([found[p] for p in operands], [program.describe(p) for p in operands])
    return terms, found


def _same_shape(left: Shape, right: Shape) -> bool:
    if len(left) != len(right):
        return False
    unlike = [pair for pair in zip(left, right, strict=True) if not same_size(*pair)]
    if unlike and all(isinstance(one, Dim) or isinstance(other, Dim) for one, other in unlike):
        raise UndeterminedError(
            f"array_equal of shapes {left} and {right} depends on whether they are equal; give "
            "both operands the same sizes"
        )
    return not unlike


def _sources(terms: Sequence[Term], shapes: Shapes, result: int) -> list[list[Axis] | None]:
    found: dict[int, list[Feeders]] = {}
    consumed: set[Axis] = set()
    for position in reachable(terms, [result]):
        term, rank = terms[position], len(shapes[position])
        if term.op is Op.ARGUMENT:
            found[position] = [frozenset({(term.place, axis)}) for axis in range(rank)]
        elif isinstance(term.detail, Reduce):
            own, (name, axes, keepdims) = found[term.operands[0]], term.detail
            consumed.update(*(own[axis] or () for axis in axes))
            surviving = surviving_axes(len(own), axes, keepdims)
            kept = (frozenset() if axis in axes else own[axis] for axis in surviving)
            found[position] = list(kept) if REDUCTIONS[name].form is Form.TOTALS else [None]
        else:
            fed = (
                [frozenset() if a is None else own[a] for a in feeding_axes(len(own), rank)]
                for own in map(found.__getitem__, term.operands)
            )
            found[position] = [_union(several) for several in zip(*fed, strict=True)]
    every = [pair for feeders in found[result] for pair in feeders or ()]
    tangled = consumed | {pair for pair in every if every.count(pair) > 1}
    return [sorted(each) if each and not each & tangled else None for each in found[result]]


def _union(several: Sequence[Feeders]) -> Feeders:
    return None if None in several else frozenset().union(*filter(None, several))
