"""Runs Python in a process whose arrays and scratch memory come from `guard.c`."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from akg_compare.runtime import _native

HERE = Path(__file__).parent
# Its place in NumPy's table of C functions.
_SET_HANDLER = 304
_CAPSULE_NAME = b"mem_handler"


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory(prefix="guard-")
    command = ["cc", "-shared", "-fPIC", "-O2", "-o", f"{folder.name}/guard.so", HERE / "guard.c"]
    subprocess.run(command, check=True)
    return folder


def start(code):
    """Returns the process, whose output can be read line by line."""
    command = [sys.executable, "-uc", f"import {__name__} as guarding; guarding.guard()\n{code}"]
    environment = os.environ | {"LD_PRELOAD": f"{_built().name}/guard.so"}
    root = HERE.parents[2]
    return subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True)


def guard():
    """Turns the preloaded allocator on, for this process and not for its compiler's."""
    library, python = ctypes.CDLL(os.environ.pop("LD_PRELOAD")), ctypes.pythonapi
    maps = Path("/proc/self/maps").read_text().splitlines()
    own = (line.split()[0] for line in maps if line.endswith(os.path.realpath(_native.__file__)))
    ends = [int(end, 16) for span in own for end in span.split("-")]
    library.guard_callers(ctypes.c_void_p(min(ends)), ctypes.c_void_p(max(ends)))

    def function(source, result, *parameters):
        return ctypes.PYFUNCTYPE(result, *parameters)(source)

    thing, pointer, text = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
    opened = function(("PyCapsule_GetPointer", python), ctypes.POINTER(pointer), thing, text)
    capsule = function(("PyCapsule_New", python), thing, pointer, text, pointer)
    handler = ctypes.addressof(ctypes.c_char.in_dll(library, "guard_handler"))
    table = opened(np._core._multiarray_umath._ARRAY_API, None)
    function(table[_SET_HANDLER], thing, thing)(capsule(handler, _CAPSULE_NAME, None))
