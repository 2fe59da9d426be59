"""MetaSchedule's builder and runner, set up for one kernel. Each works in processes of its own."""

import functools
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm.s_tir.meta_schedule import builder, runner

from akg_compare.errors import TargetError
from akg_compare.plan.steps import Step
from akg_compare.runtime.targets import Target
from akg_compare.tuning import candidates, problems

# Both include starting a worker, which imports TVM.
BUILD_SECONDS, RUN_SECONDS = 120, 60
_CONNECT_SECONDS = 5

# An RPC tracker's host and port, and the key that its devices registered under.
Tracker = tuple[str, int, str]


class Outcome(NamedTuple):
    """A candidate's seconds a call and the checksums of its answers, or why there are none."""

    seconds: float
    answers: tuple[float, ...] = ()
    error: str | None = None


class Bench:
    """Builds and tries candidates. One that crashes or hangs only fails its own trial."""

    def __init__(
        self, step: Step, target: Target, tasks: Sequence[problems.Problem], tracker: Tracker | None
    ) -> None:
        _share_imports()
        evaluate = functools.partial(_evaluate, tasks)
        hooks = {"f_alloc_argument": lambda *_: [], "f_run_evaluator": evaluate}
        if tracker is None:
            self._runner = runner.LocalRunner(timeout_sec=RUN_SECONDS, **hooks)
        else:
            servers = _servers(tracker)
            config = runner.RPCConfig(*tracker, session_timeout_sec=RUN_SECONDS)
            self._runner = runner.RPCRunner(config, max_workers=servers, **hooks)
        self._builder = builder.LocalBuilder(
            max_workers=min(len(os.sched_getaffinity(0)), 16),
            timeout_sec=BUILD_SECONDS,
            f_build=functools.partial(candidates.build, step, target),
            f_export=candidates.export,
        )
        self._is_remote = tracker is not None

    def build(self, batch: Sequence[dict[str, int]]) -> list[Any]:
        """Return a `BuilderResult` for each set of choices."""
        modules, target = map(candidates.carrier, batch), tvm.target.Target("llvm")
        return list(self._builder.build([builder.BuilderInput(each, target) for each in modules]))

    def run(self, built: Sequence[Any], together: bool = False) -> Iterator[Outcome]:
        """Try each built candidate: in turn, or `together` on all the remote devices."""
        start = (self._start(each) for each in built)
        futures = list(start) if together and self._is_remote else start
        for result, future in zip(built, futures, strict=True):
            result = result if future is None else future.result()
            if result.error_msg is not None:
                yield Outcome(float("inf"), error=str(result.error_msg).strip())
            else:
                seconds, *answers = (float(each.value) for each in result.run_secs)
                yield Outcome(seconds, tuple(answers))

    def close(self) -> None:
        self._runner.pool.shutdown()

    def _start(self, built: Any) -> Any:
        if built.error_msg is not None:
            return None
        return self._runner.run([runner.RunnerInput(built.artifact_path, "cpu", [])])[0]


def _share_imports() -> None:
    """Have TVM's workers start as this process did: with our package, and with no slow import."""
    hiding = Path(tempfile.mkdtemp())
    for slow in ("torch", "ml_dtypes"):
        (hiding / f"{slow}.py").write_text("raise ImportError")
    (hiding / "akg_compare").symlink_to(Path(__file__).parents[1])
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


def _evaluate(tasks: Sequence[problems.Problem], *arguments: Any) -> list[float]:
    # A remote runner passes its session first.
    module, device, _, _ = arguments[-4:]
    return problems.solve(tasks, module, device)
