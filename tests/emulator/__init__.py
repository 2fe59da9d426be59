"""Runs the CUDA path with no GPU.

Each kernel goes through NVRTC as usual. Its CUDA C is kept beside the real image, and when a
stand-in for the driver is given that image it compiles the C for the host and runs that.
With AKG_COMPARE_TEST_HOME set the pairs are kept there, beside the cached kernels.
"""

import ctypes
import functools
import hashlib
import os
import pkgutil
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from akg_compare.runtime import worker

HERE = Path(__file__).parent
_COMPILE = ["g++", "-shared", "-fPIC", "-w", "-std=c++17"]


@functools.cache
def start():
    """Put the stand-in where the driver would be, for the rest of this process."""
    scratch = tempfile.TemporaryDirectory(prefix="emulator-")
    path = os.path.join(scratch.name, "libcuda.so.1")
    flags = ["-O1", "-pthread", "-Wl,-soname,libcuda.so.1", "-o", path]
    subprocess.run([*_COMPILE, *flags, HERE / "driver.cpp"], check=True)
    driver = ctypes.CDLL(path)
    driver.emulated_take_fault.restype = ctypes.c_char_p
    driver.emulated_pool_take.restype = ctypes.c_uint64
    driver.scratch = scratch
    # Kernels that were built with another header may lack what this driver looks for.
    name = "emulated-" + hashlib.sha256((HERE / "device.h").read_bytes()).hexdigest()[:8]
    folder = Path(os.environ.get("AKG_COMPARE_TEST_HOME") or scratch.name, name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for image in folder.glob("*.cubin"):
        _register(driver, image.read_bytes(), image.with_suffix(""))
    ask = worker.call

    def ask_and_register(function, *arguments, **library):
        if library:  # Another library's process, which compiles nothing.
            return ask(function, *arguments, **library)
        result, images = ask(f"{__name__}:recording", folder, function, *arguments)
        for image, stem in images:
            _register(driver, image, stem)
        return result

    worker.call = ask_and_register
    return driver


def variable(driver, name):
    """Return one of the stand-in's `emulated_` counters and settings, such as `launches`."""
    return ctypes.c_long.in_dll(driver, f"emulated_{name}")


def recording(folder, function, *arguments):
    """Answer a request in the compiler's process, and list each GPU image that it makes."""
    from akg_compare.compiler.codegen import nvrtc

    images = []
    recorder = functools.partial(_compile, nvrtc, nvrtc.compile_source, images, folder)
    with mock.patch.object(nvrtc, "compile_source", recorder):
        return pkgutil.resolve_name(function)(*arguments), images


def _compile(nvrtc, compile_for_gpu, images, folder, source, architecture):
    compiled = compile_for_gpu(source, architecture)
    name = re.search(r"__global__ void (?:__launch_bounds__\(\d+\) )?(\w+)", source)[1]
    text = (
        f"{(HERE / 'device.h').read_text()}\n{source.removeprefix(nvrtc.PREAMBLE)}\n"
        f'extern "C" void run(void **addresses) {{ call_with({name}, addresses); }}\n'
        f"int parameter_count = count_of({name});\n"
        f"bool has_barriers = {int('_sync' in source.removeprefix(nvrtc.PREAMBLE))};\n"
    )
    stem = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}-{architecture}"
    stem.with_suffix(".cpp").write_text(text)
    stem.with_suffix(".cubin").write_bytes(compiled.cubin)
    images += [(compiled.cubin, stem), (compiled.ptx.encode() + b"\0", stem)]
    return compiled


def _register(driver, image, stem):
    flags = ["-O0", "-fno-strict-aliasing", "-ffp-contract=off", "-o", f"{stem}.draft"]
    compiling = shlex.join([*_COMPILE, *flags, f"{stem}.cpp", driver._name])
    command = f"{compiling} && {shlex.join(['mv', f'{stem}.draft', f'{stem}.so'])}"
    size, architecture = len(image), int(stem.name.rpartition("_")[2])
    driver.emulated_register(
        image,
        ctypes.c_size_t(size),
        ctypes.c_long(architecture),
        os.fsencode(f"{stem}.so"),
        os.fsencode(command),
    )
