"""Restates our own reductions of floats, whose reducers TVM cannot take apart for threads."""

from collections.abc import Callable, Sequence

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from akg_compare.compiler.user_te import loops
from akg_compare.compiler.user_te.blocks import block_of
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import REDUCTIONS
from akg_compare.te import elements
from akg_compare.te.broadcasting import Indices, compute, parts_of, unravel
from akg_compare.te.rules import applied, typed
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, ceil_div, int64, product, substitute
from akg_compare.te.tir.statements import Statement, sequence

# The rows of the reduction table that a block may be, by the dtypes of its totals.
_ROWS = {
    ("float32",): ("max", "min"),
    ("float64",): ("max", "min"),
    ("float64", "float64"): ("_sum_compensated",),
    ("int32", "int64"): ("argmax",),
    ("int64", "int64"): ("argmax",),
}
# How many threads a step has at most, and how many terms each takes at least.
_THREADS, _TERMS = 1 << 16, 64
# Gives the words of an output's term.
_Reader = Callable[[Indices, Expr], list[Expr]]


def with_bare_sum(block: s_tir.SBlock) -> s_tir.SBlock:
    """Stop hiding the total of a plain sum, so that TVM knows it. Its terms stay hidden."""
    store = block.body
    if not (block.init is not None and isinstance(getattr(store, "value", None), tirx.Add)):
        return block
    total, dtype = tirx.BufferLoad(store.buffer, store.indices), str(store.buffer.dtype)
    if dtype != "float64" or not tvm_ffi.structural_equal(
        [block.init.value, store.value.a],
        [elements.literal(0, dtype), elements.evaluate(Op.ADD, dtype, dtype, total, total).a],
    ):
        return block
    init, body = (
        tirx.BufferStore(store.buffer, value, store.indices)
        for value in (tirx.const(0, dtype), tirx.Add(total, store.value.b))
    )
    return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body, init)


def in_steps(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Take each of the others in steps, if it is long and has too few outputs to fill a GPU."""
    nests, temporaries = list[Statement](), list(func.body.block.alloc_buffers)
    for nest in tirx.stmt_list(func.body.block.body):
        steps = _steps(block) if (block := block_of(nest)) and block.init is not None else None
        nests.append(steps.body if steps else nest)
        temporaries += steps.alloc_buffers if steps else ()
    return loops.with_root(func, sequence(*nests), temporaries)


def _merged(name: str, one: Sequence[Expr], other: Sequence[Expr]) -> tuple[Expr, ...]:
    row, both = REDUCTIONS[name], typed(*one, *other)
    if (fold := row.fold) is None:
        return (applied(row.combine, *both),)
    return tuple(applied(lambda *n: fold.merge(n[: len(one)], n[len(one) :]), *both))


def _steps(block: s_tir.SBlock) -> s_tir.SBlock:
    """Return a root block that does the same as a reduction of ours, or None."""
    outputs, terms = loops.outputs(block), loops.terms(block)
    stores, loads = all_of(block.body, tirx.BufferStore), all_of(block.body, ir.TensorLoad)
    totals, written = (
        [tirx.BufferLoad(n.buffer, n.indices) for n in stores],
        {n.buffer for n in stores},
    )
    words = list({each.source: each for each in loads if each.source not in written}.values())
    types = tuple(str(each.ty.dtype) for each in totals)
    is_long = 0 < outputs <= _THREADS // 16 and terms > 4 * _TERMS
    if not is_long or types != tuple(str(each.ty.dtype) for each in words):
        return None
    values = [each.value for each in all_of(block.body, tirx.Bind) or stores]
    is_same = tvm_ffi.structural_equal
    name = next((n for n in _ROWS.get(types, ()) if is_same(values, _merged(n, totals, words))), "")
    if not name:
        return None
    starts = tuple(each.value for each in all_of(block.init, tirx.BufferStore))
    reducer = te.comm_reducer(lambda one, other: _merged(name, one, other), lambda *_: starts)
    inputs = [te.placeholder(each.source.shape, each.ty.dtype) for each in words]
    swept = [each for each in block.iter_vars if each.iter_type == tirx.IterVar.CommReduce]
    sizes, shape = [n.dom.extent.astype("int64") for n in swept], list(stores[0].buffer.shape)

    def first(at: Indices, place: Expr) -> list[Expr]:
        axes = *stores[0].indices, *(each.var for each in swept)
        known = dict(zip(axes, (*at, *unravel(place, sizes)), strict=True))
        return [x(*substitute(n.indices, known)) for x, n in zip(inputs, words, strict=True)]

    def step(read: _Reader, length: Expr, terms: float) -> Sequence[te.Tensor]:
        count = int(min(_THREADS // outputs, terms / _TERMS)) if terms > 4 * _TERMS else 1
        k = te.reduce_axis((int64(0), ceil_div(length, count)), "k")

        def part(at: Indices) -> Expr:
            place = k.var * count + at[-1]
            if name != "_sum_compensated":
                # These may see the last term twice, and TVM simplifies a guard in them slowly.
                return reducer(tuple(read(at[:-1], tirx.min(place, length - 1))), axis=k)
            pairs = zip(read(at[:-1], place), starts, strict=True)
            return reducer(tuple(tirx.if_then_else(place < length, *n) for n in pairs), axis=k)

        if count == 1:
            return parts_of(compute(shape, lambda at: part((*at, ZERO)), block.name_hint))
        parts = parts_of(compute([*shape, count], part, f"{block.name_hint}_in_{count}"))
        return step(lambda at, place: [each(*at, place) for each in parts], int64(count), count)

    made = te.create_prim_func([*inputs, *step(first, product(sizes), terms)])
    buffers = [each.source for each in (*words, *totals)]
    return substitute(made.body, dict(zip(made.params, buffers, strict=True))).block
