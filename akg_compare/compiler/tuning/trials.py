"""One trial of a candidate's library, in a worker. It needs no TVM."""

import ctypes
import pkgutil
import signal
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from akg_compare.errors import TargetError
from akg_compare.ir.plan.commands import Status
from akg_compare.runtime.loading import Library

_TRIAL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Problem(NamedTuple):
    """`numbers` and `samples` are the arguments of `trial.c`.

    A result is a slice of the samples, the bytes in a number, and the largest that is not a NaN.
    """

    numbers: np.ndarray
    samples: np.ndarray
    results: list[tuple[slice, int, int]]

    def figure(self, numbers: np.ndarray, samples: np.ndarray) -> float:
        """Read the copies that a trial has changed: its seconds if timed, or else a checksum."""
        status, is_timed, nanoseconds = numbers[:3].tolist()
        if status == Status.OUT_OF_MEMORY:
            raise TargetError("its arrays do not fit in memory; tune at a smaller size")
        if status:
            raise TargetError(f"the candidate failed with status {status}")
        if is_timed:
            return nanoseconds / 1e9
        checksum = 0
        for where, size, largest in self.results:
            values = samples[where].view(f"u{size}").copy()
            # Which NaN comes out depends on the order of an instruction's operands.
            values[values << 1 >> 1 > largest] = np.iinfo(values.dtype).max
            checksum = zlib.crc32(values.tobytes(), checksum)
        return checksum


def solve(image: bytes, tasks: Sequence[Problem]) -> list[float]:
    """Return a candidate's figure for each problem."""
    library, figures = Library(image), []
    for task in tasks:
        numbers, samples = task.numbers.copy(), task.samples.copy()
        _TRIAL(library.address("akg_trial"))(numbers.ctypes.data, samples.ctypes.data)
        figures.append(task.figure(numbers, samples))
    return figures


def within(seconds: float, function: str, *arguments: object) -> object:
    """Call "module:name". The system ends this process if that takes too long, even in C."""
    resolved = pkgutil.resolve_name(function)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return resolved(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
