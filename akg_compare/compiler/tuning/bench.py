"""Builds candidates and tries them, in workers: one that crashes or hangs fails its own trial."""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from akg_compare.compiler.tuning.optimizer import Chosen
from akg_compare.compiler.tuning.problems import Job
from akg_compare.compiler.tuning.trials import Problem
from akg_compare.errors import TargetError
from akg_compare.runtime.targets import Target
from akg_compare.runtime.worker import CrashError, NotTakenError, Worker

BUILD_SECONDS, RUN_SECONDS = 120.0, 60.0
# A remote trial may have to wait for its device.
_QUEUE_SECONDS = 600
_MOST_BUILDERS = 4
# Each library that a worker has run leaves its threads there.
_RUNS_A_WORKER = 32
_PACKAGE = "akg_compare.compiler.tuning"
BUILD = f"{_PACKAGE}.candidates:build"

T = TypeVar("T")
R = TypeVar("R")
# An RPC tracker's host and port, and the key that its devices registered under.
Tracker = tuple[str, int, str]


class Built(NamedTuple):
    """A candidate's library, or why it has none."""

    job: Job
    choices: Chosen
    library: bytes
    error: str | None = None


class Measurement(NamedTuple):
    """A candidate's seconds a call and the checksums of its answers, or why there are none."""

    seconds: float
    answers: tuple[float, ...] = ()
    error: str | None = None


class Bench:
    """Its workers are its own, so that other threads can go on compiling."""

    def __init__(self, tracker: Tracker | None = None) -> None:
        self._tracker, self._ends, self._is_closed = tracker, contextlib.ExitStack(), False
        self._idle: dict[str, list[Worker]] = {"tvm": [], "numpy": []}
        self.devices, self._runs = 1, 0

    def __enter__(self) -> "Bench":
        if self._tracker:
            with contextlib.ExitStack() as on_failure:
                on_failure.push(self)
                count = f"{_PACKAGE}.remote:count_devices"
                self.devices = self._call("tvm", RUN_SECONDS, count, self._tracker)
                on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._ends.close()

    def choices(self, job: Job, target: Target) -> tuple[Chosen, dict[str, list[int]]]:
        """Return the choices that the default schedule takes, and those that it offers."""
        function = f"{_PACKAGE}.candidates:default_choices"
        return self._call("tvm", BUILD_SECONDS, function, job.step.signature, target)

    def build(self, requests: Sequence[tuple[Job, Target, Chosen]]) -> list[Built]:
        def built(job: Job, target: Target, choices: Chosen) -> Built:
            try:
                library = self._call("tvm", BUILD_SECONDS, BUILD, job.step, target, choices)
            except TargetError as error:
                return Built(job, choices, b"", str(error))
            return Built(job, choices, library)

        builders = min(len(os.sched_getaffinity(0)), _MOST_BUILDERS)
        return [*_in_threads(builders, lambda request: built(*request), requests)]

    def run(self, built: Sequence[Built]) -> Iterator[Measurement]:
        """Time and check each candidate, one at a time on each device."""
        return _in_threads(self.devices, lambda n: self._measure(n, n.job.problems), built)

    def seconds(self, built: Built) -> float:
        """Time a candidate once more."""
        return self._measure(built, built.job.problems[:1]).seconds

    def _measure(self, built: Built, tasks: Sequence[Problem]) -> Measurement:
        if built.error:
            return Measurement(math.inf, error=built.error)
        try:
            if self._tracker:
                request = built.library, tasks, self._tracker, RUN_SECONDS
                limit = RUN_SECONDS + _QUEUE_SECONDS
                figures = self._call("tvm", limit, f"{_PACKAGE}.remote:solve", *request)
            else:
                self._runs, solve = self._runs + 1, f"{_PACKAGE}.trials:solve"
                if self._runs % _RUNS_A_WORKER == 0 and self._idle["numpy"]:
                    self._idle["numpy"].pop().close()
                figures = self._call("numpy", RUN_SECONDS, solve, built.library, tasks)
        except TargetError as error:
            return Measurement(math.inf, error=str(error))
        return Measurement(figures[0], tuple(figures[1:]))

    def _call(self, library: str, seconds: float, *request: object) -> Any:
        """Call a function in an idle worker that has imported the library, or in a new one."""
        idle, timed = self._idle[library], (f"{_PACKAGE}.trials:within", (seconds, *request))
        worker = None
        try:
            # There may be none, and one that has crashed or been idle for long takes no request.
            with contextlib.suppress(IndexError, NotTakenError):
                return (worker := idle.pop()).call(*timed)
            if self._is_closed:
                raise TargetError("the search was stopped")
            worker = self._ends.enter_context(contextlib.closing(Worker(library)))
            return worker.call(*timed)
        except CrashError as error:
            if error.status == -signal.SIGALRM:
                raise TargetError(f"it did not end within {seconds:g} s") from None
            raise
        finally:
            idle += [worker] if worker else []


def _in_threads(count: int, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """An interrupt does not wait for the threads, which end when their workers are closed."""
    pool = ThreadPoolExecutor(count)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
