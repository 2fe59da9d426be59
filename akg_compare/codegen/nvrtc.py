"""Compiles generated CUDA C with NVRTC, under our own flags: TVM's flush subnormals to zero."""

from typing import Any, NamedTuple

from akg_compare.errors import TargetError
from akg_compare.schedules.lowering.cuda.text import PREAMBLE, kernel_in

_IEEE_FLAGS = ("--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=false")


class Compiled(NamedTuple):
    """Machine code for one architecture, its PTX, and the assembler's report on registers."""

    cubin: bytes
    ptx: str
    log: str


def source_of(module: Any) -> str:
    """Return the CUDA C of a module that TVM generated."""
    return PREAMBLE + kernel_in(module)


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
