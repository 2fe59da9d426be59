"""Rows whose contenders are whole Python processes."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import akg_compare as ac
from benchmarks import memory, timing
from benchmarks.results import ALLOCATING, FAILED, NOT_APPLICABLE, Result

COMMAND_LINE = "import sys; from akg_compare.cli import main; sys.exit(main())"


class ChildError(Exception):
    """A timed process failed, or gave a wrong result."""


def environment(**extra: str) -> dict[str, str]:
    """Return an environment in which a child imports the package that this process did."""
    paths = [str(Path(ac.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **extra}


def command(code: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", code, *arguments]


def run(code: str, *arguments: str, **variables: str) -> tuple[float, str]:
    """Run Python code in a new process; return the seconds taken and what it printed."""
    env = environment(**variables)
    start = time.perf_counter()
    child = subprocess.run(command(code, *arguments), env=env, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise ChildError(f"exit status {child.returncode}. {last_line}")
    return elapsed, child.stdout


def race(result: Result, samplers: Mapping[str, timing.Sampler], seconds: float) -> None:
    """Run each contender once, to warm the caches and to check it; then time those that pass."""
    working = {}
    for name, sampler in samplers.items():
        try:
            sampler()
            working[name] = sampler
        except ChildError as error:
            result.drop(name, FAILED if name == ALLOCATING else NOT_APPLICABLE, error)
    result.times.update(timing.interleave(working, seconds))


def race_jobs(
    result: Result, jobs: Mapping[str, Sequence[str]], check: Callable[[str], None], seconds: float
) -> None:
    """Time each job and take its peak memory. Ours runs only if `check` accepts its JSON."""
    samplers = {name: lambda job=job: [run(*job)[0]] for name, job in jobs.items()}
    try:
        check(run(*jobs[ALLOCATING], "--json")[1])
    except ChildError as error:
        result.drop(ALLOCATING, FAILED, error)
        del samplers[ALLOCATING]
    race(result, samplers, seconds)
    for name in result.times:
        if peak := memory.peak_anonymous_bytes(command(*jobs[name]), environment()):
            result.extra_bytes[name] = peak
