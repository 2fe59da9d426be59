"""Compiles generated CUDA C with NVRTC, under our own flags: TVM's flush subnormals to zero."""

import ctypes
from types import ModuleType
from typing import NamedTuple, Protocol

from akg_compare.errors import TargetError
from akg_compare.runtime import toolkit
from akg_compare.runtime.targets import OLDEST_GPU

_IEEE_FLAGS = ("--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=false")
_CACHES_FROM = (12, 9)

# What TVM's code names. Its own preamble would need the CUDA toolkit's headers.
PREAMBLE = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF ((double)CUDART_INF_F)
#define CUDART_NAN ((double)CUDART_NAN_F)
struct half {
  unsigned short bits;
  half() = default;
  __device__ explicit half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
__device__ inline float div_fullf(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float rcp_approxf(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
__device__ inline float sqrt_approxf(float a) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}
#if __CUDA_ARCH__ >= 800
#define AKG_EXTREME(name) asm(#name ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a;
#else
#define AKG_EXTREME(name) return a != a ? a : b != b ? b : f##name##f(a, b);
#endif
__device__ inline float max_nanf(float a, float b) { AKG_EXTREME(max) }
__device__ inline float min_nanf(float a, float b) { AKG_EXTREME(min) }
__device__ inline int akg_own_fail(int *flag, int status) { return *flag = status, 0; }
"""


class Module(Protocol):
    """The code that TVM generated. This file does not import TVM."""

    def inspect_source(self, form: str, /) -> str: ...


class Compiled(NamedTuple):
    """Machine code for one architecture, its PTX, and the assembler's report on registers."""

    cubin: bytes
    ptx: str
    log: str


def kernel_in(module: Module) -> str:
    """Return the kernel that TVM generated, without TVM's preamble."""
    text = module.inspect_source("cuda")
    return text[text.index('extern "C" __global__') :]


def source_of(module: Module) -> str:
    """Return the CUDA C of a module that TVM generated."""
    return PREAMBLE + kernel_in(module)


def version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


def compile_source(source: str, architecture: str) -> Compiled:
    """Compile CUDA C for an architecture such as `sm_90`. No GPU is needed."""
    nvrtc, release = _bindings(), version()
    _, known = nvrtc.nvrtcGetSupportedArchs()
    if int(architecture.removeprefix("sm_")) not in known:
        names = ", ".join(f"sm_{each}" for each in known if each >= OLDEST_GPU)
        raise TargetError(
            f"NVRTC {release[0]}.{release[1]} cannot compile for {architecture}; install a release "
            f"that can, or give ac.compile one of {names} as its target"
        )
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def output(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        content = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return bytes(content)

    flags = [f"--gpu-architecture={architecture}", "--ptxas-options=-v", "-w"]
    if release >= _CACHES_FROM:
        # We have a cache, and NVRTC would start the driver to reach its own.
        flags.append("--no-cache")
    options = [flag.encode() for flag in (*flags, *_IEEE_FLAGS)]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise TargetError(f"NVRTC could not compile the kernel for {architecture}: {log}")
        return Compiled(output("CUBIN"), output("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _bindings() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        # The bindings take one that is loaded already, so the cache's key names the right one.
        for library in found.libraries if (found := toolkit.nvrtc()) else ():
            ctypes.CDLL(str(library))
        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as missing:
        raise TargetError(
            f'compiling for CUDA needs NVRTC ({missing}); run `pip install ".[cuda]"` in a '
            'checkout of akg-compare, or `pip install ".[cuda12]"` beside libraries for CUDA 12'
        ) from None
    return nvrtc
