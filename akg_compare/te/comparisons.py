"""The six comparisons as TE. `schedules/cpu.py` and `schedules/cuda.py` schedule them."""

from tvm import te, tirx

from akg_compare.ir.ops import Op
from akg_compare.te import elements
from akg_compare.te.broadcasting import Value, elementwise


def compare(op: Op, dtype: str, input1: Value, input2: Value) -> te.Tensor:
    """Return `less_equal` or its kin: broadcast both inputs, select 1 or 0, and cast to bool."""
    ones = elementwise(op.value, lambda a, b: elements.one_or_zero(op, dtype, a, b), input1, input2)
    return as_bool(ones)


def as_bool(numbers: te.Tensor) -> te.Tensor:
    """Cast a tensor of integers to bool."""
    return elementwise("as_bool", lambda number: tirx.Cast("bool", number), numbers)
