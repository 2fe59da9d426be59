"""The one thing that setup.cfg cannot say: how to build the dispatcher and the thread pool."""

from glob import glob

import numpy
from setuptools import Extension, setup

NATIVE = "akg_compare/runtime/native"
native = Extension(
    "akg_compare.runtime._native",
    sources=sorted(set(glob(f"{NATIVE}/*.c")) - {f"{NATIVE}/export.c", f"{NATIVE}/packed.c"}),
    depends=sorted(glob(f"{NATIVE}/*.h")),
    include_dirs=[numpy.get_include()],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=gnu11", "-O2", "-ffp-contract=off", "-g0", "-fvisibility=hidden"],
    libraries=["m", "dl", "pthread"],
    py_limited_api=True,
)
setup(ext_modules=[native])
