"""Random programs, run with and without `ac.fuse` on guarded memory.

python -m tests.frontend.programs numpy 0 5000
"""
