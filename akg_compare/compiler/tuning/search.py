"""One kernel's search: try candidates, keep those that are right, and confirm the winner."""

import contextlib
import math
import time
from collections.abc import Callable

from akg_compare.compiler.tuning import verdict
from akg_compare.compiler.tuning.bench import Bench, Built, Tracker
from akg_compare.compiler.tuning.evolution import Chosen, Evolution, default_choices
from akg_compare.compiler.tuning.problems import Job
from akg_compare.errors import TargetError
from akg_compare.runtime.targets import Target

# The cost model learns between batches.
_BATCH = 4


def search(
    job: Job,
    target: Target,
    most_trials: int,
    deadline: float,
    seed: int,
    known: Chosen,
    tracker: Tracker | None,
    advance: Callable[[int], None],
) -> tuple[float, float, Chosen, Chosen, int, int]:
    """Search a step's schedule. `known` holds an earlier record's choices, to try again.

    Returns the first six fields of a `TuneResult`. Only a confirmed winner is the best.
    """
    choices = default_choices(job.step.signature, target)
    default, evolution = choices.taken, Evolution(job.step.signature, target, seed)
    earlier = default | {n: v for n, v in known.items() if v in choices.offered.get(n, ())}
    batch, trials = [default, *[earlier] * (earlier != default)], 0
    right: list[tuple[float, Built]] = []
    with contextlib.closing(Bench(tracker)) as bench:
        while batch:
            built = bench.build([(job, target, each) for each in batch])
            for candidate, outcome in zip(built, bench.run(built, together=True), strict=True):
                if not trials:
                    expected = outcome
                if expected.error:
                    raise TargetError(f"the default schedule could not be tried: {expected.error}")
                is_right, trials = outcome.answers == expected.answers, trials + 1
                right += [(outcome.seconds, candidate)] * is_right
                evolution.tell(candidate.choices, outcome.seconds if is_right else math.inf)
                advance(1)
            room = min(max(_BATCH, bench.devices), most_trials - trials)
            batch = evolution.propose(room) if room > 0 and time.monotonic() < deadline else []
        ranked = [candidate for _, candidate in sorted(right[1:], key=lambda each: each[0])]
        best, *seconds = verdict.winner(bench.seconds, right[0][1], ranked)
    return seconds[0], seconds[1], default, best.choices, trials, trials - len(right)
