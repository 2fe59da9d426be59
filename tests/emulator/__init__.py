"""Runs the CUDA path with no GPU.

Each kernel goes through NVRTC as usual. Its CUDA C is also compiled for the host, and a stand-in
for the driver runs that whenever it is asked to launch the real image.
"""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def compile_library(output, *arguments):
    command = ["g++", "-shared", "-fPIC", "-w", "-std=c++17", "-o", output, *arguments]
    subprocess.run(command, check=True)


@functools.cache
def start():
    """Put the stand-in where the driver would be, for the rest of this process."""
    # TVM goes first, or it would take the stand-in for a driver.
    from akg_compare.compiler import nvrtc

    folder = tempfile.TemporaryDirectory(prefix="emulator-")
    path = os.path.join(folder.name, "libcuda.so.1")
    compile_library(path, "-O1", "-Wl,-soname,libcuda.so.1", HERE / "driver.cpp")
    driver = ctypes.CDLL(path)
    driver.emulated_take_fault.restype = ctypes.c_char_p
    driver.folder = folder
    variable(driver, "architecture").value = int(os.environ.get("EMULATED_ARCHITECTURE", "90"))
    compile_for_gpu = nvrtc.compile_source

    def compile_for_both(source, architecture):
        compiled = compile_for_gpu(source, architecture)
        name = re.search(r"void __launch_bounds__\(\d+\) (\w+)", source)[1]
        text = (
            f'#include "{HERE / "device.h"}"\n{source.removeprefix(nvrtc.PREAMBLE)}\n'
            f'extern "C" void run(void **addresses) {{ call_with({name}, addresses); }}\n'
            f"bool has_barriers = {int('_sync' in source)};\n"
        )
        stem = tempfile.mkdtemp(dir=folder.name)
        Path(stem, "kernel.cpp").write_text(text)
        flags = ["-O0", "-fno-strict-aliasing", "-ffp-contract=off"]
        compile_library(f"{stem}/kernel.so", *flags, f"{stem}/kernel.cpp", path)
        size = ctypes.c_size_t(len(compiled.cubin))
        driver.emulated_register(compiled.cubin, size, f"{stem}/kernel.so".encode())
        return compiled

    nvrtc.compile_source = compile_for_both
    return driver


def variable(driver, name):
    """Return one of the stand-in's counters: launches, waits, stream, device or architecture."""
    return ctypes.c_long.in_dll(driver, f"emulated_{name}")
