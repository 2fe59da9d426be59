"""Prints each program that is wrong or refused, and the counts so far."""

import collections
import sys

from tests.frontend.programs.sweeping import described, sweep

library, first, stop = sys.argv[1], *map(int, sys.argv[2:])
calls, programs = collections.Counter(), collections.Counter()
for seed, verdicts in sweep(library, first, stop):
    words = [word for word, _ in verdicts]
    calls.update(words)
    programs[worst := min(words, key=["wrong", "refused", "same", "raised"].index)] += 1
    if worst in ("wrong", "refused"):
        print(described(library, seed, verdicts, worst), flush=True)
    if (seed + 1) % 50 == 0 or seed + 1 == stop:
        print(f"# to {seed + 1}: programs {dict(programs)}, calls {dict(calls)}", flush=True)
sys.exit(bool(calls["wrong"]))
