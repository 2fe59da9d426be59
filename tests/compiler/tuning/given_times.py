"""The search on the real choices of CUDA kernels, with times that a formula gives.

`python -m tests.compiler.tuning.given_times SEEDS TRIALS` prints how near the best it comes.
"""

import functools
import itertools
import math
import sys
from typing import NamedTuple

import numpy as np

import akg_compare as ac
from akg_compare.compiler.tuning import candidates, search
from akg_compare.compiler.tuning.bench import Built, Measurement
from akg_compare.runtime import targets
from tests.plans import steps_of

GPU, NOISE = targets.named("sm_90"), 0.01
MATRIX, BYTES = np.zeros((99, 99), "float32"), np.zeros(99, "uint8")
CALLS = {
    "elementwise": (ac.less, BYTES, BYTES),
    "broadcast": (ac.less_equal, MATRIX, MATRIX[0]),
    "transposed": (ac.less, MATRIX, MATRIX.T),
    "count": (lambda a, b: ac.count(a < b), MATRIX, MATRIX),
    "rows": (lambda a, b: ac.count(a < b, axis=1), MATRIX, MATRIX),
    "columns": (lambda a, b: ac.count(a < b, axis=0), MATRIX, MATRIX),
}


@functools.cache
def space(kernel):
    """Returns the default, what is offered, and a column of values for each choice."""
    signature = steps_of(*CALLS[kernel], on_gpu=True)[-1].signature
    default, offered = candidates.default_choices(signature, GPU)
    columns = np.array([*itertools.product(*offered.values())], float).T
    return default, offered, dict(zip(offered, columns, strict=True))


def times(kernel, rng):
    """Returns the time of every schedule, on a card and at a size that are drawn at random.

    Choices meet in the occupancy, the bytes in flight, the width of an access and the last wave.
    """
    c, size = space(kernel)[2], CALLS[kernel][1].itemsize
    processors, most_threads = rng.integers(40, 133), rng.choice([1024, 1536, 2048])
    elements, row, wanted = 2 ** rng.uniform([22, 6, 13], [27, 12, 15.5])
    threads, lanes, unroll = c["threads"], c["lanes"], c["unroll"]
    square = c.get("tile", 0) ** 2
    steps = np.maximum(square / threads / lanes, 1) if "tile" in c else c.get("steps", unroll)

    registers = 24 + 2 * lanes * unroll * max(size / 4, 0.5)
    by_memory = 100_000 // np.maximum(square * size, 1)
    by_threads = np.minimum(most_threads // threads, 65536 // (registers * threads))
    resident = np.clip(np.minimum(by_threads, by_memory), 1, 32)
    tiles = np.ceil(elements / (threads * lanes * steps))
    grid = np.minimum(c["blocks"], tiles)
    active = np.minimum(resident, grid / processors)
    latency = wanted / (active * threads * lanes * unroll * size * 2)

    width = np.minimum(c["vector_bytes"], lanes * size)
    issue = rng.uniform(1, 3) / width + rng.uniform(0.5, 2) / (lanes * size * steps) ** 0.5
    scattered = np.log2(lanes * size / width) * np.where(c["interleave"], *rng.uniform(0, 0.1, 2))
    waves = grid / (processors * active)
    tail = np.ceil(waves) / waves * np.ceil(tiles / grid) / (tiles / grid)
    per_block = rng.uniform(20, 400) * grid / elements
    team = np.minimum(c.get("team", 1), threads)
    merging = np.log2(team) * team / row / 8 + ("team" in c) * 8 / (team * lanes * size) / 4
    edges = 4 / c["tile"] if "tile" in c else 0
    # What the compiler happens to make of each loop body.
    body = (np.log2(each).astype(int) for each in (lanes, unroll, c["vector_bytes"]))
    luck = rng.uniform(1, 1.02, (5, 5, 5))[tuple(body)]
    bound = (1 + latency**2 + issue**2) ** 0.5 * (1 + np.maximum(registers - 96, 0) / 100)
    return bound * tail**0.25 * (1 + scattered + per_block + merging + edges) * luck


class GivenBench(NamedTuple):
    """It looks a time up in a table with an axis for each choice, and adds noise."""

    default: dict
    offered: dict
    table: np.ndarray
    rng: np.random.Generator
    noise: float = NOISE
    devices: int = 1

    def exactly(self, chosen):
        return self.table[tuple(values.index(chosen[n]) for n, values in self.offered.items())]

    def choices(self, *_):
        return self.default, self.offered

    def build(self, requests):
        return [Built(job, chosen, b"") for job, _, chosen in requests]

    def seconds(self, built):
        return self.exactly(built.choices) * self.rng.lognormal(0, self.noise)

    def run(self, built):
        seconds = map(self.seconds, built)
        return [Measurement(n, error=None if n < math.inf else "it crashed") for n in seconds]

    def search(self, trials, seed=0):
        return search.search(self, None, GPU, trials, math.inf, seed, {}, lambda _: None)


def over_the_best(kernel, seed, trials=32):
    """Returns the times of the tuner's result, the default, and the best of as many draws."""
    (default, offered, _), rng = space(kernel), np.random.default_rng([seed, *kernel.encode()])
    table = times(kernel, rng)
    table = (table / table.min()).reshape([len(each) for each in offered.values()])
    bench = GivenBench(default, offered, table, rng)
    drawn = min(bench.exactly(default), *rng.choice(table.ravel(), trials - 1))
    return bench.exactly(bench.search(trials, seed).best), bench.exactly(default), drawn


if __name__ == "__main__":
    print("kernel, schedules; then within 3%, median and worst of: tuned, default, random")
    seeds, trials = map(int, sys.argv[1:])
    for name in CALLS:
        ratios = np.array([over_the_best(name, seed, trials) for seed in range(seeds)]).T
        figures = (f"{np.mean(n <= 1.03):4.0%} {np.median(n):.3f} {n.max():.3f}" for n in ratios)
        print(f"{name:12}{len(space(name)[2]['threads']):6}", *figures, sep="   ")
