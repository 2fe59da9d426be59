"""Faults to plant in the TE stages. They run in the compiler's process."""

import pkgutil
from unittest import mock

from tvm import tirx

from akg_compare.compiler.lowering.cuda import counting
from akg_compare.ir.ops import Op
from akg_compare.runtime.targets import Target
from akg_compare.te import broadcasting, elements, parallel, reductions, routines
from akg_compare.te.rules import applied

follow, one_or_zero = broadcasting._follow, elements.one_or_zero


def _second_element(index, size, full):
    return tirx.const(1, "int64") if broadcasting._same(size, 1) else follow(index, size, full)


def _doubled(rule, *operands):
    """Spoils the stage that finishes a sum, which alone takes one word."""
    return (
        applied(lambda word: rule(word + word), *operands)
        if len(operands) == 1
        else applied(rule, *operands)
    )


_TO_THE_RIGHT = {f"{n}_left": routines.LOOKUPS[f"{n}_right"] for n in ("search", "bisect")}
SPOILERS = {
    "broadcast index": (broadcasting, "_follow", _second_element),
    "select": (elements, "one_or_zero", lambda op, dtype, a, b: one_or_zero(op, dtype, b, a)),
    "reducer": (reductions, "_combine", lambda name, operand, a, b: tirx.BitwiseXor(a, b)),
    "argmax": (reductions, "_first", tirx.Max),
    "fold": (reductions, "applied", _doubled),
    "lookup": (routines, "LOOKUPS", _TO_THE_RIGHT),
    "mark": (parallel, "_bit", lambda value: 1 - value.astype("int64")),
    "count": (parallel, "_counted", lambda count, dtype: (count * 2).astype(dtype)),
    "merge": (parallel, "_BARE", parallel._BARE | {Op.ADD: tirx.BitwiseXor}),
    # No fault: it takes the way of AVX-512 on any CPU.
    "wide": (Target, "vector_bytes", 64),
    # No fault: a GPU's threads flush their counts after each tile, as they do after 2**31 elements.
    "early flush": (counting, "_MOST_UNFLUSHED", 1),
    "bit order": (reductions, "_weighted", lambda value, bit: value << (7 - bit)),
}


def answer(spoiler, function, *arguments):
    with mock.patch.object(*SPOILERS[spoiler]):
        return pkgutil.resolve_name(function)(*arguments)
