"""The hardware and the versions that a run's figures belong to."""

from __future__ import annotations

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path

import akg_compare as ac

CORES = len(os.sched_getaffinity(0))
_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "numpy", "torch", "jax", "numexpr", "numba")
_VECTOR_FLAGS = ("avx512f", "avx2", "sse4_2", "sve", "asimd")


def proc_fields(path: str) -> dict[str, str]:
    """Read a /proc file of `name: value` lines."""
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def cache_bytes() -> int:
    """Return the size of all the CPU's caches, or 0 if the system does not tell."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[cache.name, (cache / "shared_cpu_list").read_text()] = kibibytes * 1024
    return sum(sizes.values())


def foreign_seconds() -> float:
    """Return a running total of the time that our cores gave to other programs."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, _, _, _, _, stolen = map(int, counts[:8])
            ticks += user + nice + system + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def describe() -> dict[str, str]:
    """Return the facts by name."""
    cpu = proc_fields("/proc/cpuinfo")
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    facts = {
        "CPU": cpu.get("model name", platform.machine()),
        "cores": str(CORES),
        "vectors": next((flag for flag in _VECTOR_FLAGS if flag in flags), "unknown"),
        "caches": f"{cache_bytes() / 2**20:.0f} MiB",
        "memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB",
        "Python": platform.python_version(),
        "akg-compare": ac.__version__,
    }
    for package in _PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "missing"
    return facts
