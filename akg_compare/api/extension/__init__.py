"""What a tool on top of the compiler may use. `verify` imports nothing else of it.

A tool writes a kernel as a rule on nodes, calls it on operands, and reads its results:

>>> count_above = Rule("values limit", lambda _, x, limit: [reduce("count", x > limit)])
>>> read(count_above.call(None, None, as_operand([1, 5, 9], "x"), np.int64(4))[0])
2
"""

import importlib
from typing import TYPE_CHECKING

from akg_compare.api.arithmetic import astype
from akg_compare.api.extension.blocks import fold_blocks
from akg_compare.api.extension.operands import (
    Array,
    are_plain_on_gpu,
    as_operand,
    dtype_name,
    in_ticks,
    is_in_c_order,
    plain_array,
    readable,
    to_host,
)
from akg_compare.api.extension.rules import (
    ColumnPair,
    Rule,
    arange,
    column_rule,
    first_true,
    nth_true,
    sliced,
    take_flat,
)
from akg_compare.api.extension.uploads import uploaded_beside
from akg_compare.forks import no_fork
from akg_compare.frontend.fusion import unwatched
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import frames, labels
from akg_compare.interop.columns.column import Column
from akg_compare.interop.columns.reading import may_be_annotated
from akg_compare.interop.kinds import place_of, take
from akg_compare.interop.session import read, read_all
from akg_compare.ir import comparing
from akg_compare.ir.arithmetic import absolute, combine
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.integer_gap import IntegerGap
from akg_compare.ir.nodes import (
    Node,
    in_order,
    join,
    literal,
    parts,
    position,
    select,
    size,
    spread,
)
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import reduce, reduction
from akg_compare.ir.selections import joined
from akg_compare.runtime.storage import write_whole

# fmt: off
__all__ = [  # noqa: RUF022
    # Write a rule: nodes, their arithmetic, their indices, and reductions.
    "Node", "Op", "literal", "size", "select", "spread", "parts", "join", "in_order",
    "convert", "widen", "absolute", "combine", "comparing", "IntegerGap",
    "position", "arange", "sliced", "take_flat", "joined",
    "reduce", "reduction", "first_true", "nth_true",
    # Run it: on plain tensors, on columns with nulls, times or units, or as NumPy code.
    "Rule", "column_rule", "ColumnPair", "unwatched", "astype", "fold_blocks", "uploaded_beside",
    # Read its results.
    "read", "read_all", "to_host",
    # Look at an operand.
    "Array", "Column", "Place", "place_of", "dtype_name", "is_in_c_order", "may_be_annotated",
    "as_operand", "plain_array", "are_plain_on_gpu", "readable", "take", "in_ticks",
    "frames", "labels", "items",
    # Run a library that may crash in another process, and write a file atomically.
    "worker", "write_whole",
]
# fmt: on

# A comparison of two arrays starts sooner without these.
_ON_DEMAND = {"worker": "akg_compare.runtime.worker", "items": "akg_compare.interop.columns.items"}

if TYPE_CHECKING:
    from akg_compare.interop.columns import items
    from akg_compare.runtime import worker
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with no_fork:
            return importlib.import_module(_ON_DEMAND[name])
