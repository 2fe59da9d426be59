"""Lowers the tasks that write sorted runs. Each is serial, so both targets share this."""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from akg_compare.compiler.lowering.nest import Nest
from akg_compare.te.broadcasting import unravel
from akg_compare.te.runs import READS
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import Expr, all_of, product
from akg_compare.te.tir.statements import Statement, sequence

# Given how many tasks there are and the work of each, returns the loop over a thread's share.
Share = Callable[[Expr, Callable[[Expr], Statement]], Statement]


def tasks(nest: Nest, share: Share) -> Statement:
    """Return the stage's own routine, with each read replaced by the element that gives it."""
    assert nest.definition.scatter
    stage, loops = nest.definition.scatter.stage, list[tirx.For]()
    body, inputs = stage.body, [*stage.input_placeholders]
    while isinstance(body, tirx.For):
        loops, body = [*loops, body], body.body
    declared = (each.buffer for each in all_of(body, tirx.AllocBuffer))
    places: dict[Buffer, Buffer] = {n: nest.allocate(n.name, str(n.dtype)) for n in declared}
    places[stage.output_placeholders[0]] = nest.arrays[-1]

    def evaluated(reads: tirx.AttrStmt) -> Statement:
        if reads.attr_key != READS:
            return reads.body
        copies = {inputs.index(_loaded(n).source): n for n in tirx.stmt_list(reads.body)}
        at = tuple(_loaded(next(iter(copies.values()))).indices)

        def keep(name: str, _: Expr, value: Expr) -> Statement | None:
            if (own := copies.get(nest.definition.memory[name].part)) is None:
                return None
            put = ir.TensorLoad, lambda each: value if each.source in inputs else each
            return store(own.buffer, tvm_ffi.structural_map(own.value, put))

        return nest.element(lambda name, _: nest.read(name, at), keep)

    def loaded(each: ir.TensorLoad) -> Expr:
        return load(places[each.source], each.indices[0]) if each.source in places else each

    def stored(each: tirx.BufferStore) -> Statement:
        return store(places[each.buffer], each.value, each.indices[0])

    def task(number: Expr) -> Statement:
        counters = unravel(number, [loop.extent for loop in loops])
        bound = map(tirx.Bind, (loop.loop_var for loop in loops), counters)
        steps = (ir.TensorLoad, loaded), (tirx.BufferStore, stored), (tirx.AttrStmt, evaluated)
        return sequence(*bound, tvm_ffi.structural_map(body.seq[-1], list(steps)))

    return share(product(loop.extent for loop in loops), task)


def _loaded(copy: tirx.BufferStore) -> ir.TensorLoad:
    return all_of(copy.value, ir.TensorLoad)[-1]
