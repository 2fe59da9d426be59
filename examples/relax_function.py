"""Put a fused function into a Relax graph with `emit_te`, and schedule the whole graph.

python examples/relax_function.py
"""

from typing import Any

import numpy as np
import tvm
from tvm import relax

import akg_compare as ac
from akg_compare.schedules import schedule


@ac.fuse
def outliers_per_row(x: Any, limit: Any) -> Any:
    # Written as a negation, so that a NaN is an outlier.
    return ac.count(~(abs(x) <= limit), axis=1)


builder = relax.BlockBuilder()
x = relax.Var("x", relax.TensorType((2, 3), "float32"))
limit = relax.Var("limit", relax.TensorType((3,), "float32"))
with builder.function("main", [x, limit]):
    negated = builder.emit(relax.op.negative(x))
    builder.emit_func_output(builder.emit_te(outliers_per_row, negated, limit))
# Relax's own operators become TIR functions here, so that they are scheduled too.
module = schedule(relax.transform.LegalizeOps()(builder.get()))
machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())

values, limits = np.float32([[0.5, np.nan, -9], [1, -2, 3]]), np.float32([1, 2, 3])
counts = machine["main"](tvm.runtime.tensor(values), tvm.runtime.tensor(limits)).numpy()
assert np.array_equal(counts, (~(abs(values) <= limits)).sum(axis=1))
print("outliers in each row:", counts.tolist())
