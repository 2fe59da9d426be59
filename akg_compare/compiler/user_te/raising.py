"""Finds the calls that raise, which must stay out of parallel loops.

On one thread TVM's runtime drops such a loop's error, and on several it loses the error's class.
"""

from typing import Any

from tvm import ir

from akg_compare.te.checks import RAISE
from akg_compare.te.tir.expressions import all_of


def may_raise(node: Any) -> bool:
    return any(each.value.startswith(RAISE) for each in all_of(node, ir.StringImm))
