"""Compiles generated CUDA C with NVRTC, under our own flags: TVM's flush subnormals to zero."""

from typing import Any, NamedTuple

from akg_compare.errors import TargetError

_IEEE_FLAGS = ("--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=false")

# The types that TVM's code names. Its own preamble would need the CUDA toolkit's headers.
PREAMBLE = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;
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
"""


class Compiled(NamedTuple):
    """Machine code for one architecture, its PTX, and the assembler's report on registers."""

    cubin: bytes
    ptx: str
    log: str


def source_of(module: Any) -> str:
    """Return the CUDA C of a module that TVM generated."""
    text = module.inspect_source("cuda")
    return PREAMBLE + text[text.index('extern "C" __global__') :]


def compile_source(source: str, architecture: str) -> Compiled:
    """Compile CUDA C for an architecture such as `sm_90`. No GPU is needed."""
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except (ImportError, RuntimeError) as missing:
        raise TargetError(
            f'compiling for CUDA needs NVRTC ({missing}); run `pip install ".[cuda]"` in a '
            "checkout of akg-compare"
        ) from None

    def output(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        content = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return bytes(content)

    # We have a cache, and NVRTC would start the driver to reach its own.
    flags = [f"--gpu-architecture={architecture}", "--no-cache", "--ptxas-options=-v", "-w"]
    options = [flag.encode() for flag in (*flags, *_IEEE_FLAGS)]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = output("ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise TargetError(f"NVRTC could not compile the kernel for {architecture}: {log}")
        return Compiled(output("CUBIN"), output("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
