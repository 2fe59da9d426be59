"""Finds the NVRTC that compiles CUDA kernels, and tells it from others without loading it."""

import functools
import glob
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# For each major version of CUDA: our extra, and the first release of the driver that runs its code.
RELEASES = {12: ("cuda12", 525), 13: ("cuda", 580)}
# Where NVIDIA's wheels put it.
_IN_WHEELS = ("nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib")


class Nvrtc(NamedTuple):
    """Its files, in the order of loading. With none, the system's loader is left to find it."""

    libraries: tuple[Path, ...]
    version: str


@functools.cache
def nvrtc() -> Nvrtc | None:
    """Return the NVRTC of the installed bindings' major version, or None with no bindings."""
    records = (glob.glob("cuda_bindings-*.dist-info", root_dir=each or ".") for each in sys.path)
    if not (record := next((found[0] for found in records if found), None)):
        return None
    bindings = record.removeprefix("cuda_bindings-").removesuffix(".dist-info")
    major = bindings.partition(".")[0]
    for folder in _folders(major):
        if os.path.isfile(library := Path(folder, f"libnvrtc.so.{major}").absolute()):
            # Its companion's name has the minor version, and the size tells patches apart.
            companions = sorted(library.parent.glob(f"libnvrtc-builtins.so.{major}.*"))[-1:]
            release = companions[0].name.partition(".so.")[2] if companions else major
            return Nvrtc((*companions, library), f"{release}-{library.stat().st_size}")
    return Nvrtc((), bindings)


def _folders(major: str) -> Iterator[str]:
    for root in sys.path:
        yield from (os.path.join(root, each.format(major=major)) for each in _IN_WHEELS)
    # That of a conda environment.
    yield os.path.join(sys.prefix, "lib")
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    homes = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    yield from (os.path.join(home, "lib64") for home in homes if home)
    yield f"/usr/lib/{os.uname().machine}-linux-gnu"
