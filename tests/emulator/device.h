// What generated CUDA C needs in order to run on the host. `grid.h` runs the grid.
#include <stdint.h>

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef _Float16 half;
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(threads)
// Blocks run one at a time, so one copy serves them all.
#define __shared__ static
#define alignas(bytes) __attribute__((aligned(bytes)))

struct emulated_index { unsigned x; };
extern "C" {
extern emulated_index threadIdx, blockIdx;
void __syncthreads();
int __syncthreads_or(int holds);
const uint64_t *emulated_exchange(uint64_t value);
void emulated_fault(const char *what);
float fmaf(float, float, float), fmodf(float, float), floorf(float), truncf(float), sqrtf(float);
float ceilf(float), nearbyintf(float), fabsf(float), nextafterf(float, float);
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
float expf(float), logf(float), tanhf(float), powf(float, float), fmaxf(float, float), fminf(float, float);
double exp(double), log(double), tanh(double), pow(double, double), fmax(double, double), fmin(double, double);
double ceil(double), nearbyint(double), fabs(double);
double fma(double, double, double), fmod(double, double), floor(double), trunc(double), sqrt(double);
}

// A GPU faults on a vector access that is not aligned to its size, where the host would not.
#define VECTOR(name, type, count)                                                  \
  struct name {                                                                    \
    type lanes[count];                                                             \
    void operator=(const name &other) {                                            \
      if (((uintptr_t)this | (uintptr_t)&other) % sizeof(name))                    \
        emulated_fault("a misaligned vector access");                              \
      __builtin_memcpy(lanes, other.lanes, sizeof lanes);                          \
    }                                                                              \
  };
#define VECTORS(name, type) VECTOR(name##2, type, 2) VECTOR(name##4, type, 4)
VECTORS(char, signed char) VECTORS(uchar, uchar) VECTORS(short, short) VECTORS(ushort, ushort)
VECTORS(int, int) VECTORS(uint, uint) VECTORS(float, float)
VECTOR(double2, double, 2) VECTOR(longlong2, int64_t, 2) VECTOR(ulonglong2, uint64_t, 2)

template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
// For floats, CUDA's drop a NaN.
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
template <typename T> T __ldcv(T *at) { return *at; }
template <typename T> T __ldcg(T *at) { return *at; }
template <typename T> T __ldg(T *at) { return *at; }

#define LANE (int)(threadIdx.x % 32)
template <typename T> T __shfl_sync(unsigned, T value, int lane) {
  union { uint64_t bits; T value; } held = {0};
  held.value = value, held.bits = emulated_exchange(held.bits)[lane & 31];
  return held.value;
}
template <typename T> T __shfl_xor_sync(unsigned all, T value, int by) { return __shfl_sync(all, value, LANE ^ by); }
template <typename T> T __shfl_up_sync(unsigned all, T value, int by) { return __shfl_sync(all, value, LANE < by ? LANE : LANE - by); }
template <typename T> T __shfl_down_sync(unsigned all, T value, int by) { return __shfl_sync(all, value, LANE + by > 31 ? LANE : LANE + by); }
// TVM's reductions pass a width, which is always a warp's.
template <typename T> T __shfl_sync(unsigned all, T value, int lane, int) { return __shfl_sync(all, value, lane); }
template <typename T> T __shfl_down_sync(unsigned all, T value, int by, int) { return __shfl_down_sync(all, value, by); }
inline unsigned __activemask() { return ~0u; }
#define ACROSS_WARP(name, type, given, step)                    \
  inline type name(unsigned, type value) {                      \
    const uint64_t *all = emulated_exchange(given);             \
    type total = all[0];                                        \
    for (int lane = 1; lane < 32; lane++) { type own = all[lane]; total = step; } \
    return total;                                               \
  }
ACROSS_WARP(__ballot_sync, uint, !!value, total | own << lane)
ACROSS_WARP(__any_sync, int, !!value, total | own)
ACROSS_WARP(__all_sync, int, !!value, total & own)
ACROSS_WARP(__reduce_add_sync, uint, value, total + own)
ACROSS_WARP(__reduce_max_sync, uint, value, max(total, own))
ACROSS_WARP(__reduce_min_sync, uint, value, min(total, own))
inline void __syncwarp() { emulated_exchange(0); }

inline float div_fullf(float a, float b) { return a / b; }
// As the worst that PTX allows: a step low, and with no subnormals.
inline float rcp_approxf(float a) {
  float near = nextafterf(1 / a, 0);
  return fabsf(a) < 0x1p-126f ? 1 / (a * 0) : fabsf(near) < 0x1p-126f ? near * 0 : near;
}
inline float sqrt_approxf(float a) { return sqrtf(a); }
inline float max_nanf(float a, float b) { return a != a || b != b ? a + b : a > b || (a == b && __builtin_signbit(b)) ? a : b; }
inline float min_nanf(float a, float b) { return -max_nanf(-a, -b); }
inline uint64_t __cvta_generic_to_global(const void *at) { return (uint64_t)at; }
inline void *__cvta_global_to_generic(uint64_t at) { return (void *)at; }
inline int akg_own_fail(int *flag, int status) { return *flag = status, 0; }
inline void __threadfence() {}
#define ATOMIC(name, step) \
  template <typename T> T atomic##name(T *at, T value) { T old = *at; *at = step; return old; }
ATOMIC(Exch, value) ATOMIC(Add, old + value) ATOMIC(Max, max(old, value)) ATOMIC(Min, min(old, value))
ATOMIC(Or, old | value) ATOMIC(And, old & value) ATOMIC(Xor, old ^ value)
template <typename T> T atomicCAS(T *at, T expected, T value) { T old = *at; if (old == expected) *at = value; return old; }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __popc(uint bits) { return __builtin_popcount(bits); }
inline int __ffs(uint bits) { return __builtin_ffs(bits); }
inline int __clz(uint bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline uint __funnelshift_r(uint low, uint high, uint by) { return ((uint64_t)high << 32 | low) >> (by & 31); }
inline uint __byte_perm(uint low, uint high, uint picks) {
  uint result = 0;
  for (int n = 0; n < 4; n++) result |= (((uint64_t)high << 32 | low) >> 8 * (picks >> 4 * n & 7) & 255) << 8 * n;
  return result;
}

template <typename... Parameters>
void call_with(void (*kernel)(Parameters...), void **addresses) {
  int next = 0;
  struct in_order {
    in_order(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  } call{kernel, *(Parameters *)addresses[next++]...};
}

template <typename... Parameters>
constexpr int count_of(void (*)(Parameters...)) { return sizeof...(Parameters); }
