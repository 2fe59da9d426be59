"""Random programs, run with and without `ac.fuse` on guarded memory.

python -m tests.trace.programs numpy 0 5000
"""
