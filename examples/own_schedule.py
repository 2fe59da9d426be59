"""Use the operators in your own TE, under your own schedule or a ready-made one.

python examples/own_schedule.py
"""

import numpy as np
import tvm
from tvm import te

import akg_compare as ac
from akg_compare.schedules import schedule

SIZE = 100_003

before, after = (te.placeholder((SIZE,), "float32", name) for name in ("before", "after"))
changed = ac.not_equal(before, after)
cost = te.compute((SIZE,), lambda i: changed[i].astype("int32") * 5, "cost")
function = te.create_prim_func([before, after, cost])

own = tvm.s_tir.Schedule(function)
*stages, last = own.get_child_blocks(own.get_sblock("root"))
for stage in stages:
    own.compute_inline(stage)
outer, lanes = own.split(own.get_loops(last)[0], [None, 8])
own.parallel(outer)
own.vectorize(lanes)

# A NaN differs from everything, itself included. TVM's own != says that it differs from nothing.
a, b = np.random.default_rng(0).choice(np.float32([1, 2, np.nan]), (2, SIZE))
for name, module in {"own": own.mod, "ready-made": schedule(function, "cpu")}.items():
    out = tvm.runtime.empty((SIZE,), "int32")
    tvm.tirx.build(module, "llvm")(tvm.runtime.tensor(a), tvm.runtime.tensor(b), out)
    assert np.array_equal(out.numpy(), (a != b) * 5)
    print(f"{name} schedule: cost {out.numpy().sum():,}")

# Generating CUDA C needs no GPU.
built = tvm.tirx.build(schedule(function, "cuda"), {"kind": "cuda", "arch": "sm_80"})
source = built.imports[0].inspect_source("cuda")
print("CUDA schedule:", next(line for line in source.splitlines() if "__global__" in line))
