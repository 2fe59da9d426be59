// What generated CUDA C needs in order to run on the host. `grid.h` runs the grid.
#include <stdint.h>

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef _Float16 half;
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
uint64_t emulated_shuffle(uint64_t value, int distance);
void emulated_fault(const char *what);
float fmaf(float, float, float), fmodf(float, float), floorf(float), truncf(float), sqrtf(float);
float ceilf(float), nearbyintf(float);
double ceil(double), nearbyint(double);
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
template <typename T> T __ldcv(T *at) { return *at; }
template <typename T> T __shfl_xor_sync(unsigned, T value, int distance) {
  union { uint64_t bits; T value; } held = {0};
  held.value = value, held.bits = emulated_shuffle(held.bits, distance);
  return held.value;
}
inline float div_fullf(float a, float b) { return a / b; }
inline float sqrt_approxf(float a) { return sqrtf(a); }
inline void __threadfence() {}
inline uint64_t atomicExch(uint64_t *at, uint64_t value) { uint64_t old = *at; *at = value; return old; }
template <typename T> T atomicCAS(T *at, T expected, T value) { T old = *at; if (old == expected) *at = value; return old; }
template <typename T> T atomicAdd(T *at, T value) { T old = *at; *at += value; return old; }
template <typename T> T atomicOr(T *at, T value) { T old = *at; *at |= value; return old; }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline uint64_t atomicMax(uint64_t *at, uint64_t value) { return atomicExch(at, max(*at, value)); }

template <typename... Parameters>
void call_with(void (*kernel)(Parameters...), void **addresses) {
  int next = 0;
  struct in_order {
    in_order(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  } call{kernel, *(Parameters *)addresses[next++]...};
}

template <typename... Parameters>
constexpr int count_of(void (*)(Parameters...)) { return sizeof...(Parameters); }
