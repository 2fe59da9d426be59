"""A call whose operands are on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare.api.arithmetic import astype
from akg_compare.dispatch import function as dispatch
from akg_compare.dispatch import gpu
from akg_compare.interop import arrays
from akg_compare.interop.gpu_tensors import Session


def apply(function: dispatch.Function, options: Any, out: Any, operands: Sequence[Any]) -> Any:
    """Queue the call on the operands' device and the caller's stream."""
    names = function.names(options, len(operands))
    session = Session([*operands, out], [*names, "out"])
    taken = [session.take(each, name) for each, name in zip(operands, names, strict=True)]
    traced = function.traced(options, tuple(map(_kind, taken)))
    taken = [each.item() if isinstance(each, np.generic) else each for each in taken]
    taken += (session.take_tensor(each, "a captured array") for each in traced.captured)
    if "cuda" not in traced.runners:
        traced.runners["cuda"] = gpu.GpuRunner(traced.program, traced.is_tuple, dispatch.build)
    runner = traced.runners["cuda"]
    if out is None:
        return traced.pack(runner.run(session, None, taken))

    target = session.take_out(out)
    runner.check_out(target.view, [gpu.view_of(each) for each in taken])
    if runner.can_write_to(target.view) and not gpu.overlaps(target, taken):
        runner.run(session, target, taken)
        arrays.mark_written(out)
        return out
    return astype(runner.run(session, None, taken)[0], target.view.dtype, out=out)


def _kind(operand: Any) -> dispatch.Kind:
    if isinstance(operand, np.generic):
        return arrays.dtype_name(operand.dtype, "a scalar"), None
    view = gpu.view_of(operand)
    return view.dtype, len(view.shape)
