"""Views, joins and patches of a user's own TE tensors. In our own kernels a plan settles these."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te, tirx

from akg_compare.ir import inference
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Op
from akg_compare.ir.program import Term
from akg_compare.ir.shapes.dims import Dim, Size
from akg_compare.ir.shapes.views import Mapped
from akg_compare.te import elements, stages
from akg_compare.te.broadcasting import common_shape, compute
from akg_compare.te.kernel import spread
from akg_compare.te.tir.expressions import Expr, int64, product

At = Sequence[Expr]
_OPERATORS: dict[str, Callable[[Expr, Expr], Any]] = {
    "+": tirx.Add,
    "-": tirx.Sub,
    "*": tirx.Mul,
    "//": tirx.FloorDiv,
    "%": tirx.FloorMod,
    "max": tirx.Max,
    "min": tirx.Min,
    "broadcast": lambda one, other: common_shape([[one], [other]])[0],
}


class Shaping:
    """`extents` has the TIR size of each symbol. The caller checks that the sizes fit."""

    def __init__(self, shapes: Shapes, extents: Mapping[str, Expr]) -> None:
        self._shapes, self._extents = shapes, extents

    def size(self, size: Size) -> Expr:
        if not isinstance(size, Dim):
            return int64(size)
        if size.name:
            return self._extents[size.name].astype("int64")
        return int64(_OPERATORS[size.operator](*map(self.size, size.operands)))

    def value(self, position: int, term: Term, operands: Sequence[stages.Value]) -> stages.Value:
        if term.op is Op.SIZE:
            return self.size(term.detail)  # type: ignore[arg-type]
        if operands and isinstance(operands[0], tuple):
            return tuple(self.value(position, term, each) for each in zip(*operands, strict=True))
        shapes = [self._shapes[each] for each in term.operands]
        if term.op is Op.PATCHED:
            shapes[1] = inference.mapped(term, self._shapes).shape
        tensors = [spread(n, self._extent(own)) for n, own in zip(operands, shapes, strict=True)]
        rules: Any = {Op.VIEW: self._view, Op.PATCHED: self._patched, Op.JOINED: self._joined}

        def element(at: At) -> Expr:
            if term.op is Op.BLANK:
                return elements.literal(0, term.dtype)
            return rules[term.op](term, [each.astype("int64") for each in at], *tensors)

        return compute(self._extent(self._shapes[position]), element, term.op.value)

    def _extent(self, shape: Sequence[Size]) -> list[Any]:
        """A lone symbol keeps its own dtype, so that it is seen to be the size that it is."""
        named = (self._extents.get(str(size)) for size in shape)
        pairs = zip(shape, named, strict=True)
        return [
            n if isinstance(n, int) else self.size(n) if own is None else own for n, own in pairs
        ]

    def _view(self, term: Term, at: At, source: te.Tensor) -> Expr:
        view: Mapped = inference.mapped(term, self._shapes)
        found = [
            sum((at[axis] * self.size(step) for axis, step in moves), self.size(start))
            for start, moves, _ in view.source
        ]
        for run in view.merged:
            for inner, outer in zip(run[:0:-1], run[-2::-1], strict=True):
                size = tirx.max(self.size(view.source[inner].size), 1)
                found[outer], found[inner] = found[inner] // size, found[inner] % size
        return source(*found)

    def _patched(self, term: Term, at: At, whole: te.Tensor, part: te.Tensor) -> Expr:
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

    def _joined(self, term: Term, at: At, *pieces: te.Tensor) -> Expr:
        axis, index, choices = term.place, at[term.place], []
        for piece in pieces:
            size = piece.shape[axis].astype("int64")
            choices.append((index < size, piece(*at[:axis], index, *at[axis + 1 :])))
            index = index - size
        *others, (_, last) = choices
        return functools.reduce(lambda rest, n: tirx.if_then_else(*n, rest), others[::-1], last)


def flattened(tensor: te.Tensor) -> te.Tensor:
    shape = [size.astype("int64") for size in tensor.shape]

    def element(at: At) -> Expr:
        inner = (tirx.max(product(shape[axis + 1 :]), 1) for axis in range(len(shape)))
        return tensor(
            *(at[0] // n % tirx.max(size, 1) for n, size in zip(inner, shape, strict=True))
        )

    return compute([product(shape)], element, "flat")
