"""Write a function , tune its schedule and export it: export.py FOLDER [TRIALS]"""

import sys

import akg_compare as ac

ROWS, COLUMNS = 256, 1024
folder, trials = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 32

specs = ac.Spec((ROWS, COLUMNS), "float32"), *[ac.Spec((COLUMNS,), "float32")] * 2
function = ac.fuse(lambda x, centre, limit: ac.count(~(abs(x - centre) <= limit), axis=1))

print(ac.tune(function, *specs, trials=trials))
print("Wrote", ac.compile(function, *specs).export(folder, name="outliers"))
