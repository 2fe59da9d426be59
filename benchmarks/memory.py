"""Peak memory, read from the kernel, so that a native library's allocations count too."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from akg_compare.runtime import _native
from benchmarks.machine import proc_fields
from benchmarks.timing import Call

_SET_THP_DISABLE, _GET_THP_DISABLE = 41, 42


def extra_bytes(call: Call) -> int | None:
    """Return how far a call lifts resident memory beyond its result; None if that is unknown."""
    earlier = call()
    # Freed memory that stayed resident would hide a temporary.
    _native.release_pool()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _status_bytes("self", "VmRSS")
    except (OSError, KeyError):
        return None
    # With huge pages, a small result can lift it by 2 MB.
    prctl = ctypes.CDLL(None).prctl
    were_off = prctl(_GET_THP_DISABLE, 0, 0, 0, 0) > 0
    prctl(_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        result = call()
    finally:
        prctl(_SET_THP_DISABLE, were_off, 0, 0, 0)
    growth = _status_bytes("self", "VmHWM") - before
    allocated = 0 if result is earlier else getattr(result, "nbytes", 0)
    return max(0, growth - allocated)


def peak_anonymous_bytes(command: Sequence[str], env: Mapping[str, str]) -> int | None:
    """Run a command and sample its anonymous memory, of which the kernel keeps no peak."""
    peak = 0
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, KeyError):  # The process is ending.
                peak = max(peak, _status_bytes(str(process.pid), "RssAnon"))
            time.sleep(0.001)
    return peak or None


def _status_bytes(process: str, name: str) -> int:
    return int(proc_fields(f"/proc/{process}/status")[name].split()[0]) * 1024
