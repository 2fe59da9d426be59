"""Runs the CUDA path with no GPU.

Each kernel's CUDA C is kept beside its image, in the tests' home. When a stand-in for the driver
is given that image, it compiles the C for the host and runs that. NVRTC takes most of the time,
so a plain call's image is only a name, unless AKG_COMPARE_TEST_ALL is set.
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

from akg_compare.runtime import cache, worker
from akg_compare.runtime.storage import write_whole

HERE = Path(__file__).parent
_IMAGE = re.compile(r"\w+-sm_\d+\.(cubin|ptx|name)")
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
    known, ask, built = set(), worker.call, cache.built

    def register():
        """Another process may have made a kernel that this one then finds in the cache."""
        for image in {each for each in os.listdir(folder) if _IMAGE.fullmatch(each)} - known:
            _register(driver, folder / image)
            known.add(image)

    def ask_and_register(function, *arguments, **library):
        if library:  # Another library's process, which compiles nothing.
            return ask(function, *arguments, **library)
        result = ask(f"{__name__}:recording", folder, function, *arguments)
        register()
        return result

    def find_and_register(*arguments, is_cuda=False):
        found = built(*arguments, is_cuda=is_cuda)
        if is_cuda:
            register()
        return found

    register()
    worker.call, cache.built = ask_and_register, find_and_register
    return driver


def variable(driver, name):
    """Return one of the stand-in's `emulated_` counters and settings, such as `launches`."""
    return ctypes.c_long.in_dll(driver, f"emulated_{name}")


def recording(folder, function, *arguments):
    """Answer a request in the compiler's process, and keep each GPU image that it makes."""
    from akg_compare.compiler.codegen import nvrtc

    is_quick = function.endswith("building:build") and not os.environ.get("AKG_COMPARE_TEST_ALL")
    compile_for_gpu = None if is_quick else nvrtc.compile_source
    recorder = functools.partial(_compile, nvrtc, compile_for_gpu, folder)
    with mock.patch.object(nvrtc, "compile_source", recorder):
        return pkgutil.resolve_name(function)(*arguments)


def _compile(nvrtc, compile_for_gpu, folder, source, architecture):
    name = re.search(r"__global__ void (?:__launch_bounds__\(\d+\) )?(\w+)", source)[1]
    kernel = source.removeprefix(nvrtc.PREAMBLE)
    text = (
        f"{(HERE / 'device.h').read_text()}\n{kernel}\n"
        f'extern "C" void run(void **addresses) {{ call_with({name}, addresses); }}\n'
        f"int parameter_count = count_of({name});\n"
        f"bool has_barriers = {int('_sync' in kernel)};\n"
    )
    stem = f"{hashlib.sha256(text.encode()).hexdigest()[:24]}-{architecture}"
    if compile_for_gpu:
        compiled = compile_for_gpu(source, architecture)
        files = {".cubin": compiled.cubin, ".ptx": compiled.ptx.encode() + b"\0"}
    else:
        compiled = nvrtc.Compiled(f"{stem}\0".encode(), "", "")
        files = {".name": compiled.cubin}
    for suffix, content in ({".cpp": text.encode()} | files).items():
        with write_whole(folder / f"{stem}{suffix}") as draft:
            draft.write_bytes(content)
    return compiled


def _register(driver, path):
    image, stem, draft = path.read_bytes(), path.with_suffix(""), f"{path}.{os.getpid()}"
    flags = ["-O0", "-fno-strict-aliasing", "-ffp-contract=off", "-o", draft]
    compiling = shlex.join([*_COMPILE, *flags, f"{stem}.cpp", driver._name])
    command = f"{compiling} && {shlex.join(['mv', draft, f'{stem}.so'])}"
    driver.emulated_register(
        image,
        ctypes.c_size_t(len(image)),
        ctypes.c_long(int(stem.name.rpartition("_")[2])),
        os.fsencode(f"{stem}.so"),
        os.fsencode(command),
    )
