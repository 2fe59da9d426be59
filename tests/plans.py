"""The steps that a call would launch."""

import akg_compare as ac
from akg_compare.dtypes import SCALAR_TYPES
from akg_compare.frontend import signatures
from akg_compare.interop.kinds import view_of
from akg_compare.ir.operands import kind_of
from akg_compare.ir.plan.calls import plan
from akg_compare.ir.plan.strided import View
from akg_compare.verify.tensors.kernels import figures


def steps_of(function, *operands, on_gpu=False):
    """Operands are arrays, views or Python scalars. `diff` takes its tolerances too."""
    views = [each if isinstance(each, View) else view_of(each) for each in operands]
    given = [SCALAR_TYPES[v.dtype]() if "weak" in v.dtype else ac.Spec(*v[1::-1]) for v in views]
    if function is ac.diff:
        program = figures.traced(None, tuple(map(kind_of, given))).runner.program
    else:
        program = signatures.trace(function, given, {}).program
    return plan(program, views, on_gpu=on_gpu).steps


def step_of(function, *operands):
    (step,) = steps_of(function, *operands)
    return step
