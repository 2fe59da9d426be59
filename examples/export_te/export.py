"""Write a function in TE, tune its schedule and export it: export.py FOLDER [TRIALS]"""

import sys

from tvm import te

import akg_compare as ac

ROWS, COLUMNS = 256, 1024
folder, trials = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 32

x = te.placeholder((ROWS, COLUMNS), "float32", "x")
centre = te.placeholder((COLUMNS,), "float32", "centre")
limit = te.placeholder((COLUMNS,), "float32", "limit")
distance = te.compute(x.shape, lambda i, j: te.abs(x[i, j] - centre[j]), "distance")
# Written as a negation, so that a NaN is an outlier.
counts = ac.count(ac.logical_not(ac.less_equal(distance, limit)), axis=1)
function = te.create_prim_func([x, centre, limit, counts])

print(ac.tune(function, trials=trials))
# `compile` finds the tuner's record, if a schedule beat the default.
print("Wrote", ac.compile(function).export(folder, name="outliers"))
