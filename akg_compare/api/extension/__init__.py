"""What a tool on top of the compiler may use. `verify` imports nothing else of it.

A tool writes a kernel as a rule on nodes, calls it on operands, and reads its results:

>>> count_above = Rule("values limit", lambda _, x, limit: [reduce("count", x > limit)])
>>> read(count_above.call(None, None, as_operand([1, 5, 9], "x"), np.int64(4))[0])
2
"""

# ruff: noqa: F401, I001
import importlib
from typing import TYPE_CHECKING

from akg_compare.forks import no_fork

# Write a rule: nodes, their arithmetic, their indices, and reductions.
from akg_compare.ir.ops import Op
from akg_compare.ir.nodes import Node, in_order, join, literal, parts, select, size, spread
from akg_compare.ir import comparing
from akg_compare.ir.arithmetic import absolute, combine
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.integer_gap import IntegerGap
from akg_compare.ir.nodes import expand, position
from akg_compare.ir.selections import joined
from akg_compare.api.extension.rules import arange, first_true, nth_true, sliced, take_flat
from akg_compare.ir.reductions import reduce, reduction

# Run it: on plain tensors, on columns with nulls, times or units, or block by block.
from akg_compare.api.extension.rules import ColumnPair, Rule, column_rule, tuned_as
from akg_compare.api.extension.blocks import fold_blocks
from akg_compare.api.extension.uploads import block_of, uploaded_beside

# Or write it as NumPy code.
from akg_compare.frontend.whole import unwatched
from akg_compare.api.arithmetic import astype

# Read its results.
from akg_compare.interop.session import read, read_all
from akg_compare.api.extension.operands import to_host

# Look at an operand: where it is, what it holds, and its labels.
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import place_of, take
from akg_compare.ir.shapes.spec import Spec
from akg_compare.frontend.tracing import Array
from akg_compare.api.extension.operands import as_operand, plain_array, readable
from akg_compare.api.extension.operands import are_plain_on_gpu, dtype_name, in_ticks, is_in_c_order
from akg_compare.interop.columns.column import Column
from akg_compare.interop.columns.reading import may_be_annotated
from akg_compare.interop.columns import frames, labels

# Write a file atomically.
from akg_compare.runtime.storage import write_whole

# Call a library that may crash in another process; list a column of text or objects.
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
