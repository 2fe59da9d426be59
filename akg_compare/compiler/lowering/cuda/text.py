"""The CUDA C of a lowered kernel."""

from typing import Any

# What TVM's code names. Its own preamble would need the CUDA toolkit's headers.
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
"""


def kernel_in(module: Any) -> str:
    """Return the kernel that TVM generated, without TVM's preamble."""
    text = module.inspect_source("cuda")
    return text[text.index('extern "C" __global__') :]
