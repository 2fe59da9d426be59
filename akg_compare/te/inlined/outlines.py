"""The outline, as text, of each `te.extern` stage that lowering implements. It refuses any other.

Lowering replaces such a stage's serial loops with a parallel algorithm. It takes the stage's
`routine`, and each value that is written `...` below, from the stage. All the rest must be as here.
"""

import itertools
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, te, tirx

from akg_compare.errors import TargetError
from akg_compare.ir.reductions import Form
from akg_compare.te.broadcasting import size_of
from akg_compare.te.externs import ROUTINE, SCATTERS
from akg_compare.te.tir.expressions import Expr, int64, product
from akg_compare.te.tir.statements import Statement

# The inputs are a, b and c. An array with no index is at the loops' position; i is its flat index.
_COUNTING = "out = 0; if ((a >= 0) and (a < len(out))) {out[a] = (out[a] + 1)}"
_BIT = "(c[(b >> 6)] >> (b & 63)) & 1"
_MARK = "({0}[(((len({0}) / 129) + 1) + ({1} >> 6))] >> ({1} & 63)) & 1"
_COPY = "if (kept < len(out)) {out[kept] = a}; kept = (kept + 1)"
_MARKED = "out[(((len(out) / 129) + 1) + (i >> 6))]"
IMPLEMENTED: dict[Form | None, list[str]] = {
    None: ["routine"],
    Form.ORDERED: ["routine"],
    Form.RUNS: ["routine"],
    Form.SET: ["out = 0; routine"],
    Form.BINS: [_COUNTING, f"if (len(out) <= len(b)) {{out = b[i]}} else {{{_COUNTING}}}"],
    Form.RANKS: ["out = 0; out[0] = (out[0] + a); out[(i + 1)] = out[0]"],
    Form.SELECTION: [f"kept = 0; if ({n}) {{{_COPY}}}" for n in (_BIT, _MARK.format("c", "b"))],
    Form.MARKS: [
        "out = 0; value = a; bit = ...; "
        "if (i == ((i / 8192) * 8192)) {out[((i / 8192) + 1)] = out[0]}; "
        f"{_MARKED} = ({_MARKED} | (bit << (i & 63))); out[0] = (out[0] + bit)"
    ],
    Form.RUNNING_COUNT: [
        f"count = 0; count = (count + ({_MARK.format('b', 'a')})); result = ...; out = result"
    ],
    Form.SCAN: [
        "start = ...; total = start; value = a; is_first = (k == 0); word = ...; merged = ...; "
        "total = merged; result = ...; out = result"
    ],
    Form.RANKED: [
        f"given = b; length = ...; wanted = ...; rank = wanted; shift = {bits}; first = -128; "
        "while (shift >= 8) {shift = (shift - 8); 256 times {counts[i] = 0}; high = (a >> shift); "
        "if ((high >= first) and (high <= (first + 255))) "
        "{counts[(high - first)] = (counts[(high - first)] + 1)}; digit = 0; "
        "while ((digit < 255) and (rank >= counts[digit])) "
        "{rank = (rank - counts[digit]); digit = (digit + 1)}; first = (first + digit); "
        "if (shift >= 8) {first = (first * 256)}}; out = first"
        for bits in (8, 16, 32, 64)
    ],
    Form.ATOMIC: [
        "start = ...; if ((b >= 0) and (b < len(out))) "
        "{total = out[b]; word = a; merged = ...; out[b] = merged}"
    ],
}
_SIGNS = {"Add": "+", "Mul": "*", "Div": "/", "EQ": "==", "GE": ">=", "LT": "<", "LE": "<="}
_SIGNS |= {"Sub": "-"}
_SIGNS |= {"And": "and", "BitwiseAnd": "&", "BitwiseOr": "|", "LShift": "<<", "RShift": ">>"}


def check(op: te.ExternOp) -> None:
    """Refuse a stage whose statements are not those that lowering implements."""
    known = IMPLEMENTED[Form[op.attrs[SCATTERS]] if SCATTERS in op.attrs else None]
    if (found := _Outliner(op, known[0]).statement(op.body, ())) not in known:
        raise TargetError(f"the stage {op.name} is `{found}`, but lowering implements `{known[0]}`")


class _Outliner:
    """Prints a stage without its casts, and without the loops that cover a whole axis."""

    def __init__(self, op: te.ExternOp, model: str) -> None:
        self._names = dict(zip(op.input_placeholders, "abcdefgh", strict=False))
        self._names[op.output_placeholders[0]], self._model = "out", model
        self._sizes = [int64(1), *(size for each in self._names for size in each.shape)]

    def statement(self, node: Statement, loops: Sequence[tirx.For]) -> str:
        match node:
            case tirx.SeqStmt():
                # The words of a total share a name, and so their lines are merged.
                lines = filter(None, (self.statement(each, loops) for each in node.seq))
                return "; ".join(line for line, _ in itertools.groupby(lines))
            case tirx.For(loop_var=counter) if counter.name == "bin" and _same(node.min, 0):
                return (
                    f"{self._value(node.extent, ())} times {{{self.statement(node.body, (node,))}}}"
                )
            case tirx.While():
                body = self.statement(node.body, loops)
                return f"while {self._value(node.condition, loops)} {{{body}}}"
            case tirx.For() if _same(node.min, 0) and any(
                _same(node.extent, n) for n in self._sizes
            ):
                return self.statement(node.body, (*loops, node))
            case tirx.IfThenElse():
                ways = (n for n in (node.then_case, node.else_case) if n is not None)
                text = " else ".join(f"{{{self.statement(each, loops)}}}" for each in ways)
                return f"if {self._value(node.condition, loops)} {text}"
            case tirx.BufferStore():
                place = self._element(node.buffer, node.indices, loops)
                is_taken = f"{place} = ..." in self._model
                return f"{place} = {'...' if is_taken else self._value(node.value, loops)}"
            case tirx.AttrStmt(attr_key=key) if key == ROUTINE:
                return "routine"
        return "" if isinstance(node, tirx.AllocBuffer) else type(node).__name__

    def _value(self, node: Expr, loops: Sequence[tirx.For]) -> str:
        match node:
            case tirx.Cast():
                return self._value(node.value, loops)
            case tirx.IntImm():
                return str(int(node))
            case ir.TensorLoad():
                return self._element(node.source, node.indices, loops)
            case _ if _is_flat_index(node, loops):
                return "i"
            case _ if arrays := [
                name for n, name in self._names.items() if _same(n.shape[0], node)
            ]:
                return f"len({arrays[-1]})"
            case _ if sign := _SIGNS.get(type(node).__name__):
                return f"({self._value(node.a, loops)} {sign} {self._value(node.b, loops)})"
        return str(node)

    def _element(self, buffer: Expr, indices: Sequence[Expr], loops: Sequence[tirx.For]) -> str:
        if (name := self._names.get(buffer)) is None:
            at = "" if _same(buffer.shape[0], 1) else f"[{self._value(indices[0], loops)}]"
            return buffer.name.rstrip("0123456789") + at

        def is_position(index: Expr, size: Expr) -> bool:
            is_counter = any(n.loop_var.same_as(index) and _same(n.extent, size) for n in loops)
            return is_counter or (name != "out" and _same(index, 0))

        pairs = zip(indices, buffer.shape, strict=True)
        own = [self._value(index, loops) for index, size in pairs if not is_position(index, size)]
        return f"{name}[{', '.join(own)}]" if own else name


def _same(one: Expr, other: Expr) -> bool:
    return tvm_ffi.structural_equal(int64(size_of(one)), int64(size_of(other)))


def _is_flat_index(node: Expr, loops: Sequence[tirx.For]) -> bool:
    """Say whether an expression counts the loops' passes, with its terms in the axes' order."""
    moves = (
        loop.loop_var * product(n.extent for n in loops[axis + 1 :])
        for axis, loop in enumerate(loops)
    )
    return bool(loops) and _same(node, sum(moves, start=int64(0)))
