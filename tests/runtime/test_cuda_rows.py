"""Each row of the GPU benchmark at a small ragged size: its answer, launches, fills and waits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.interop.kinds import take
from benchmarks import gpu
from benchmarks.gpu_formulas import written_for
from benchmarks.gpu_operands import Tensor, draw
from benchmarks.gpu_rows import ROWS
from tests import emulator, strict

# Several tiles of any kernel, and more than a short axis needs to be compiled in.
ELEMENTS = 40_000
# The most launches of the rows that may take more than one, by the first word of the title.
LAUNCHES = {"select": 3, "nonzero,": 3, "cumsum": 3, "scatter": 3, "confusion": 3}
LAUNCHES |= dict.fromkeys(["top-1", "min-p", "top-50", "median"], 2)
# All but one are on a few numbers: they check `q`, list its ranks, and interpolate.
LAUNCHES["percentiles"] = 7
# Two read the logits. The rest are on counts of blocks, and on the 50 that win.
LAUNCHES["topk"] = 12
# Its function makes an array of zeros, and then writes a part of that.
LAUNCHES["local"] = 2
# The figures, the mask at its ends, a scan of that, and the pass that packs the report.
LAUNCHES["diff,"] = 5
# Other tests launch these kernels, so a plain run saves the time to compile them.
PLAIN = (ac.less_equal, ac.equal, ac.isclose)
RANKED = ("median", "percentiles 2 and 98", "topk of 50")


def ragged(row):
    shapes = [row.sizes, *(each.shape for each in row.operands if isinstance(each, Tensor))]
    sizes = row.scaled(ELEMENTS / max(map(math.prod, shapes))).sizes
    return replace(
        row,
        sizes=tuple(
            max(size, 19) | 1 if own > 16 else size
            for size, own in zip(sizes, row.sizes, strict=True)
        ),
    )


CASES = [
    pytest.param(
        ragged(row),
        id=title,
        marks=[pytest.mark.exhaustive] * (row.ours in PLAIN or title in RANKED),
    )
    for title, row in {row.title: row for row in ROWS}.items()
]


def to_torch(array):
    array = np.array(array)
    as_bytes = torch.from_numpy(array.reshape(-1).view("uint8"))
    return as_bytes.view(getattr(torch, dtypes.name_of(array.dtype))).reshape(array.shape)


@pytest.mark.parametrize("row", CASES)
def test_a_warm_call(row, cuda, traces):
    def counters():
        names = ("launches", "fills", "waits") if cuda.emulator else ()
        return np.array([emulator.variable(cuda.emulator, name).value for name in names])

    tensors = draw(row.operands, "cpu")
    operands = cuda.put(*(take(x, "x") if torch.is_tensor(x) else x for x in tensors))
    function = strict.again(row.function(np))
    function(*operands)
    traces.clear()
    before = counters()
    found = function(*operands)
    asked = counters() - before

    found = found if row.on_host else to_torch(cuda.get(found))
    assert gpu.agrees(row, found, written_for(torch, row.formula)(*tensors), ours=True)
    assert not traces
    if cuda.emulator:
        assert not cuda.emulator.emulated_take_fault()
        launches, fills, waits = asked.tolist()
        # A flag is read, to raise for an index or a `q` that is out of bounds.
        reads = bool(row.on_host or row.finds_length or row.title in ("scatter", RANKED[1]))
        most = LAUNCHES.get(row.title.split()[0], 1)
        assert (max(launches, most), fills, waits) == (most, 0, int(reads))
