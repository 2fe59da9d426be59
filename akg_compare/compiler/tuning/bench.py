"""Builds candidates, and has MetaSchedule's runner try them, each in processes of its own."""

import functools
import math
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm.s_tir.meta_schedule import runner
from tvm.support.popen_pool import PopenPoolExecutor

from akg_compare.compiler.tuning import candidates
from akg_compare.compiler.tuning.problems import Job, Problem
from akg_compare.errors import TargetError
from akg_compare.runtime.targets import Target

# Both include starting a worker, which imports TVM.
BUILD_SECONDS, RUN_SECONDS = 120, 60
_CONNECT_SECONDS = 5
_MOST_BUILDERS = 4

# An RPC tracker's host and port, and the key that its devices registered under.
Tracker = tuple[str, int, str]


class Built(NamedTuple):
    """A candidate's library, or why it has none."""

    job: Job
    choices: dict[str, int]
    path: str
    error: str | None = None


class Measurement(NamedTuple):
    """A candidate's seconds a call and the checksums of its answers, or why there are none."""

    seconds: float
    answers: tuple[float, ...] = ()
    error: str | None = None


class Bench:
    """A candidate that crashes or hangs only fails its own trial."""

    def __init__(self, tracker: Tracker | None) -> None:
        _share_imports()
        self.devices = _servers(tracker) if tracker else 1
        hooks = {"f_alloc_argument": lambda *_: [], "f_run_evaluator": _evaluate}
        # MetaSchedule's builder would start its workers again for each batch.
        workers = min(len(os.sched_getaffinity(0)), _MOST_BUILDERS)
        self._builders = PopenPoolExecutor(workers, BUILD_SECONDS)
        if tracker is None:
            self._runner = runner.LocalRunner(timeout_sec=RUN_SECONDS, **hooks)
        else:
            config = runner.RPCConfig(*tracker, session_timeout_sec=RUN_SECONDS)
            self._runner = runner.RPCRunner(config, max_workers=self.devices, **hooks)

    def build(self, requests: Sequence[tuple[Job, Target, dict[str, int]]]) -> list[Built]:
        futures = [self._builders.submit(candidates.build, job.step, *r) for job, *r in requests]
        built = []
        for (job, _, choices), future in zip(requests, futures, strict=True):
            error = future.exception()
            built.append(
                Built(job, choices, "" if error else future.result(), error and repr(error))
            )
        return built

    def run(self, built: Sequence[Built], together: bool = False) -> Iterator[Measurement]:
        """Time and check each candidate: in turn, or `together` on all the remote devices."""
        started = (self._start(each, each.job.problems) for each in built)
        return map(_measurement, built, list(started) if together else started)

    def seconds(self, built: Built) -> float:
        """Time a candidate once more."""
        return _measurement(built, self._start(built, built.job.problems[:1])).seconds

    def close(self) -> None:
        self._builders.shutdown()
        self._runner.pool.shutdown()

    def _start(self, built: Built, tasks: Sequence[Problem]) -> runner.RunnerFuture | None:
        if built.error:
            return None
        self._runner.f_run_evaluator = functools.partial(_evaluate, tasks)
        return self._runner.run([runner.RunnerInput(built.path, "cpu", [])])[0]


def _measurement(built: Built, future: runner.RunnerFuture) -> Measurement:
    result = future and future.result()
    if error := built.error or result.error_msg:
        return Measurement(math.inf, error=str(error).strip().splitlines()[-1])
    seconds, *answers = (float(each.value) for each in result.run_secs)
    return Measurement(seconds, tuple(answers))


def _share_imports() -> None:
    """Have TVM's workers start as this process did: with our package, and with no slow import."""
    hiding = Path(tempfile.mkdtemp())
    for slow in ("torch", "ml_dtypes"):
        (hiding / f"{slow}.py").write_text("raise ImportError")
    (hiding / "akg_compare").symlink_to(Path(__file__).parents[2])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(hiding), *sys.path])


def _servers(tracker: Tracker) -> int:
    try:
        # TVM's own attempt leaves a thread behind that prints a traceback.
        socket.create_connection(tracker[:2], _CONNECT_SECONDS).close()
        config = runner.RPCConfig(*tracker, session_timeout_sec=_CONNECT_SECONDS)
        servers = config.count_num_servers()
    except (OSError, ValueError) as error:
        raise TargetError(
            f"no RPC tracker answers at {tracker[0]}:{tracker[1]} "
            f"({str(error).splitlines()[0]}); start one with `python -m tvm.exec.rpc_tracker`"
        ) from None
    if not servers:
        raise TargetError(
            f"the tracker has no device with the key {tracker[2]!r}; start `python -m "
            "tvm.exec.rpc_server` on one, with --tracker and --key"
        )
    return servers


def _evaluate(tasks: Sequence[Problem], *arguments: Any) -> list[float]:
    # A remote runner passes its session first.
    module, device, _, _ = arguments[-4:]
    return solve(tasks, module, device)


def solve(
    tasks: Sequence[Problem], module: tvm.runtime.Module, device: tvm.runtime.Device
) -> list[float]:
    """Return a candidate's seconds on a timed problem, and a checksum for each of the others."""
    figures = []
    for task in tasks:
        numbers, samples = (tvm.runtime.tensor(each, device) for each in task[:2])
        module["trial"](numbers, samples)
        status, is_timed, nanoseconds = numbers.numpy()[:3].tolist()
        if status:
            raise RuntimeError(f"the candidate failed with status {status}")
        figures.append(nanoseconds / 1e9 if is_timed else task.checksum(samples.numpy()))
    return figures
