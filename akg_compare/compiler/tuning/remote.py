"""Trials on the devices of TVM's RPC tracker, from a worker."""

import socket
from collections.abc import Sequence

import tvm
from tvm import rpc

from akg_compare.compiler.tuning.trials import Problem
from akg_compare.errors import TargetError

_CONNECT_SECONDS = 5


def count_devices(tracker: tuple[str, int, str]) -> int:
    """Return how many servers have the key."""
    host, port, key = tracker
    socket.setdefaulttimeout(_CONNECT_SECONDS)
    try:
        # TVM's own attempt would go on for a minute.
        socket.create_connection((host, port)).close()
        servers = rpc.connect_tracker(host, port).summary()["server_info"]
    except (OSError, ValueError, RuntimeError) as error:
        raise TargetError(
            f"no RPC tracker answers at {host}:{port} ({str(error).splitlines()[0]}); "
            "start one with `python -m tvm.exec.rpc_tracker`"
        ) from None
    finally:
        socket.setdefaulttimeout(None)
    if not (count := sum(each["key"] == f"server:{key}" for each in servers)):
        raise TargetError(
            f"the tracker has no device with the key {key!r}; start `python -m "
            "tvm.exec.rpc_server` on one, with --tracker and --key"
        )
    return count


def solve(
    image: bytes, tasks: Sequence[Problem], tracker: tuple[str, int, str], seconds: float
) -> list[float]:
    """Return a candidate's figure for each problem. Its server ends it after `seconds`."""
    host, port, key = tracker
    try:
        session = rpc.connect_tracker(host, port).request(key, session_timeout=seconds)
        session.upload(bytearray(image), "candidate.so")
        module, figures = session.load_module("candidate.so"), []
        for task in tasks:
            numbers, samples = (tvm.runtime.tensor(each, session.cpu()) for each in task[:2])
            module["trial"](numbers, samples)
            figures.append(task.figure(numbers.numpy(), samples.numpy()))
    except (OSError, RuntimeError) as error:
        raise TargetError(f"the device failed: {str(error).strip().splitlines()[-1]}") from None
    return figures
