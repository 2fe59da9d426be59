"""Call the export with neither akg-compare nor TVM: call.py FOLDER

It needs `pip install apache-tvm-ffi`, and any library of DLPack tensors, here NumPy.
"""

import sys

import numpy as np
import tvm_ffi

outliers = tvm_ffi.load_module(f"{sys.argv[1]}/liboutliers.so")["outliers"]

x = (np.arange(256 * 1024, dtype="float32") % 11).reshape(256, 1024)
x[0, 5] = np.nan
centre, limit = np.full(1024, 5, "float32"), np.full(1024, 4, "float32")
counts = np.empty(256, "int64")
outliers(x, centre, limit, counts)
assert np.array_equal(counts, (~(abs(x - centre) <= limit)).sum(axis=1))
print(f"Python: {counts.sum()} outliers, {counts[0]} in the first row")

try:
    outliers(x.astype("float64"), centre, limit, counts)
except TypeError as error:
    print("Python:", error)
