"""Index arithmetic as TE. Only a user's TE has views, joins and patches: a plan resolves ours."""

import functools
from collections.abc import Callable, Mapping, Sequence

from tvm import te, tirx

from akg_compare.ir import inference
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Op
from akg_compare.ir.program import Term
from akg_compare.ir.shapes.dims import ARITHMETIC, Size, SizeExpr
from akg_compare.ir.shapes.sizes import substituted
from akg_compare.te import broadcasting, elements
from akg_compare.te.broadcasting import Indices, Value, broadcast_to, compute, size_of
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product

_OPERATORS = ARITHMETIC | {"max": tirx.max, "min": tirx.min}
_OPERATORS["broadcast"] = lambda one, other: broadcasting.common_shape([[one], [other]])[0]


class Shaping:
    """`extents` has the TIR size of each symbol. The caller checks that the sizes fit."""

    def __init__(self, shapes: Shapes, extents: Mapping[str, Expr]) -> None:
        self._shapes, self._extents = shapes, extents

    def size(self, size: object) -> Expr:
        wide = {name: int64(extent).astype("int64") for name, extent in self._extents.items()}
        return int64(substituted(size, wide, _OPERATORS))

    def value(self, position: int, term: Term, operands: Sequence[Value]) -> Value:
        if term.op is Op.SIZE:
            return self.size(term.detail)
        if operands and isinstance(operands[0], tuple):
            return tuple(self.value(position, term, each) for each in zip(*operands, strict=True))
        shapes = [self._shapes[each] for each in term.operands]
        if term.op is Op.PATCHED:
            shapes[1] = inference.mapped(term, self._shapes).shape
        tensors = [
            broadcast_to(n, self._extent(own)) for n, own in zip(operands, shapes, strict=True)
        ]
        rules: dict[Op, Callable[..., Expr]]
        rules = {Op.VIEW: self._view, Op.PATCHED: self._patched, Op.JOINED: self._joined}

        def element(at: Indices) -> Expr:
            if term.op is Op.BLANK:
                return elements.literal(0, term.dtype)
            return rules[term.op](term, [each.astype("int64") for each in at], *tensors)

        return compute(self._extent(self._shapes[position]), element, term.op.value)

    def _extent(self, shape: Sequence[Size]) -> list[SizeExpr]:
        """A lone symbol keeps its own dtype, so that it is seen to be the size that it is."""
        return [self._extents.get(str(size), size_of(self.size(size))) for size in shape]

    def _view(self, term: Term, at: Indices, source: te.Tensor) -> Expr:
        view = inference.mapped(term, self._shapes)
        found = [
            sum((at[axis] * self.size(step) for axis, step in moves), self.size(start))
            for start, moves, _ in view.source
        ]
        for run in view.merged:
            for inner, outer in zip(run[:0:-1], run[-2::-1], strict=True):
                size = tirx.max(self.size(view.source[inner].size), 1)
                found[outer], found[inner] = found[inner] // size, found[inner] % size
        return source(*found)

    def _patched(self, term: Term, at: Indices, whole: te.Tensor, part: te.Tensor) -> Expr:
        view, own = inference.mapped(term, self._shapes), [int64(0)] * len(part.shape)
        tests = [tirx.const(True, "bool")]
        for index, (start, moves, _) in zip(at, view.source, strict=True):
            gap = index - self.size(start)
            for axis, step in moves:
                gap = gap if step > 0 else -gap
                own[axis], gap = gap // abs(step), gap % abs(step)
                tests += [own[axis] >= 0, own[axis] < self.size(view.shape[axis])]
            tests.append(gap == 0)
        return tirx.if_then_else(tirx.all(*tests), part(*own), whole(*at))

    def _joined(self, term: Term, at: Indices, *pieces: te.Tensor) -> Expr:
        axis, index, choices = term.place, at[term.place], []
        for piece in pieces:
            size = piece.shape[axis].astype("int64")
            choices.append((index < size, piece(*at[:axis], index, *at[axis + 1 :])))
            index = index - size
        *others, (_, last) = choices
        return functools.reduce(lambda rest, n: tirx.if_then_else(*n, rest), others[::-1], last)


def flat_index(shape: Sequence[SizeExpr], strides: Mapping[int, SizeExpr]) -> te.Tensor:
    """Return each element's position, by the strides of some axes."""

    def index(at: Indices) -> Expr:
        return sum((at[axis].astype("int64") * step for axis, step in strides.items()), ZERO)

    return compute(shape, index, "position")


def flattened(tensor: te.Tensor) -> te.Tensor:
    shape = [size.astype("int64") for size in tensor.shape]
    divisors = [tirx.max(size, 1) for size in shape]
    return compute(
        [product(shape)], lambda at: tensor(*broadcasting.unravel(at[0], divisors)), "flat"
    )
