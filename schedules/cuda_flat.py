"""The CUDA schedule of selections, scans and scatters: tiles of elements, in C order.

No choice here changes the order of a float scan.
"""

from typing import Any, NamedTuple

from akg_compare.ir.plan.launching import Launch
from akg_compare.ir.plan.scanning import RUN
from akg_compare.ir.reductions import TILE, Form
from akg_compare.schedules.choices import Choices
from akg_compare.te.inlined.definition import ELEMENT, Definition

_THREADS = 256
# The operands that a thread has loaded stay in registers, and its code must compile quickly.
_REGISTERS, _UNROLLED_STATEMENTS = 32, 256


class _Kind(NamedTuple):
    # The elements that a thread takes from a tile, and the most that it loads at once by default.
    elements: int
    unroll: int
    blocks: int = 2048


KINDS = {
    Form.MARKS: _Kind(TILE // _THREADS, 32),
    Form.RUNNING_COUNT: _Kind(TILE // _THREADS, 32),
    Form.SELECTION: _Kind(TILE // _THREADS, 8),
    Form.SCAN: _Kind(RUN, RUN),
    # Each block ends by emptying its cache into the result.
    Form.ATOMIC: _Kind(4, 4, 1024),
}


def schedule(sch: Any, definition: Definition, choose: Choices) -> Launch:
    """Give a thread elements that are a block apart, so that a warp's loads stay together."""
    assert definition.scatter
    form, element = definition.scatter.form, sch.get_sblock(ELEMENT)
    elements, unroll, blocks = KINDS[form]
    inputs = definition.inputs.values()
    # An operand with gaps has an address of its own for each element.
    registers = sum(max(place.itemsize // 4, 1) + 2 * (not place.is_dense) for place in inputs)
    statements = len(sch.get(element).alloc_buffers)
    while (
        unroll > 1 and max(registers / _REGISTERS, statements / _UNROLLED_STATEMENTS) * unroll > 1
    ):
        unroll //= 2
    choose.fix({"unroll": elements} if form is Form.RUNNING_COUNT else {})
    unroll = choose("unroll", unroll, [n for n in (1, 2, 4, 8, 16, 32) if n <= elements])
    loops = sch.get_loops(element)
    whole = sch.fuse(*loops) if len(loops) > 1 else loops[0]
    tile, batch, step, thread = sch.split(whole, [None, elements // unroll, unroll, _THREADS])
    sch.reorder(tile, thread, batch, step)
    sch.bind(tile, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.unroll(step)
    blocks = choose("blocks", blocks, (512, 1024, 2048, 4096, 16384))
    return Launch(elements * _THREADS, blocks, _THREADS, fills=[0] * len(definition.outputs))
