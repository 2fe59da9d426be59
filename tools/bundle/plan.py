"""Puts the GPU benchmark's kernels in the cache, with no GPU and none of its memory.

With no compiler it fails unless they are all there, which is how a rehearsal checks them.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any
from unittest import mock

import numpy as np

from akg_compare import dtypes
from akg_compare.interop import dlpack
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.plan import commands
from akg_compare.plan.views import View
from akg_compare.runtime import driver
from benchmarks.gpu import calls
from benchmarks.operands import LAYOUTS, Array
from benchmarks.rows import Row
from tests import backends, emulator

# `python -m benchmarks gpu --device cpu` shrinks the rows by this.
_REHEARSAL_SCALE = 1 / 256


class _Planned(Exception):
    """Ends a call once its kernels exist. It carries the first result's view."""


class _Unallocated:
    """Looks like a tensor on a GPU."""

    def __init__(self, view: View, address: int) -> None:
        self.view, self.address = view, address

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICES[0], 0

    def __dlpack__(self, **_: Any) -> Any:
        device, view = self.__dlpack_device__(), self.view
        return dlpack.lend(self.address, device, view, self)


def plan_for_gpu(row: Row) -> None:
    def tensor(position: int, array: Array) -> _Unallocated:
        return _Unallocated(View.strided(array.dtype, array.shape, array.strides), position << 48)

    operands = [tensor(*p) if isinstance(p[1], Array) else p[1] for p in enumerate(row.operands, 2)]
    try:
        row.ours(*operands)
    except _Planned as planned:
        (result,) = planned.args
    if row.takes_out:
        with contextlib.suppress(_Planned):
            row.ours(*operands, out=_Unallocated(View.dense(result.dtype, result.shape), 1 << 48))


def run_on_cpu(row: Row) -> None:
    operands = [
        LAYOUTS[each.layout](np.zeros(each.shape, dtypes.to_numpy(each.dtype)))
        if isinstance(each, Array)
        else each
        for each in row.operands
    ]
    result = row.ours(*operands)
    if row.takes_out:
        row.ours(*operands, out=np.empty(result.shape, result.dtype))


def _stop(_adapter: Any, _model: Any, _queue: Any, view: View) -> None:
    raise _Planned(view)


def main() -> None:
    scale = float(os.environ["BUNDLE_SCALE"])
    if backends.has_gpu():
        raise SystemExit("This machine has a GPU; build and rehearse the bundle on one with none")
    # The tests share some of these kernels, and the emulator runs only those that it saw built.
    emulator.start()
    with (
        mock.patch.object(driver, "kernel_in", return_value=0),
        mock.patch.object(commands, "launch", return_value=0),
        mock.patch.object(DLPack, "empty", _stop),
        mock.patch.object(DLPack, "has_allocator", True),
    ):
        for row in calls(scale):
            plan_for_gpu(row)
    for row in calls(scale * _REHEARSAL_SCALE):
        run_on_cpu(row)
    print(f"The benchmark's kernels for {driver.target_of(0).name} are in the cache.")


if __name__ == "__main__":
    main()
