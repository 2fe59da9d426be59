"""Finds the calls that raise, which must stay out of parallel loops.

On one thread TVM's runtime drops such a loop's error, and on several it loses the error's class.
"""

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare.te.user_tensors import RAISE
from akg_compare.tir.expressions import Expr, all_of
from akg_compare.tir.statements import Statement, when


def may_raise(node: Any) -> bool:
    return any(each.value.startswith(RAISE) for each in all_of(node, ir.StringImm))


def without_size_checks(body: Statement) -> tuple[Statement, list[Statement]]:
    """Take out the checks that rest on sizes alone, and return them to be run beforehand."""
    indices = {axis.var for block in all_of(body, s_tir.SBlock) for axis in block.iter_vars}
    checks = []

    def taken_out(call: Any) -> Expr:
        if call.op.name != "prim.if_then_else":
            return call
        test, then, otherwise = call.args
        if all_of(test, ir.TensorLoad) or indices.intersection(all_of(test, ir.Var)):
            return call
        for fails, failure, value in ((test, then, otherwise), (tirx.Not(test), otherwise, then)):
            if _only_raises(failure):
                checks.append(when(fails, tirx.Evaluate(failure)))
                return value
        return call

    return tvm_ffi.structural_map(body, (ir.Call, taken_out)), checks


def _only_raises(value: Any) -> bool:
    if isinstance(value, tirx.Cast):
        return _only_raises(value.value)
    is_packed = isinstance(value, ir.Call) and value.op.name == "tirx.tvm_call_packed"
    return is_packed and may_raise(value)
