/* What the generated C of every export uses. */
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "runner.h"

#define AKG_PUBLIC __attribute__((visibility("default")))

/* Wide enough for every size, and for a Python integer on its way to any dtype. */
typedef __int128 akg_own_int;

static inline akg_own_int akg_own_add(int *status, akg_own_int a, akg_own_int b) {
  if (__builtin_add_overflow(a, b, &a)) *status = AKG_SCALAR_OVERFLOW;
  return a;
}

static inline akg_own_int akg_own_subtract(int *status, akg_own_int a, akg_own_int b) {
  if (__builtin_sub_overflow(a, b, &a)) *status = AKG_SCALAR_OVERFLOW;
  return a;
}

static inline akg_own_int akg_own_multiply(int *status, akg_own_int a, akg_own_int b) {
  if (__builtin_mul_overflow(a, b, &a)) *status = AKG_SCALAR_OVERFLOW;
  return a;
}

static inline akg_own_int akg_own_floor_divide(int *status, akg_own_int a, akg_own_int b) {
  if (!b) return *status = AKG_DIVISION_BY_ZERO;
  return b == -1 ? akg_own_subtract(status, 0, a) : a / b - (a % b && (a < 0) != (b < 0));
}

static inline akg_own_int akg_own_remainder(int *status, akg_own_int a, akg_own_int b) {
  return akg_own_subtract(status, a, akg_own_multiply(status, akg_own_floor_divide(status, a, b), b));
}

static inline akg_own_int akg_own_broadcast(int *status, akg_own_int a, akg_own_int b) {
  if (a != b && a != 1 && b != 1) *status = AKG_BAD_SIZE;
  return a == 1 ? b : a;
}

static inline double akg_own_real_remainder(int *status, double a, double b) {
  if (!b) *status = AKG_DIVISION_BY_ZERO;
  double rest = fmod(a, b);
  return !rest ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline double akg_own_real_floor_divide(int *status, double a, double b) {
  if (!b) *status = AKG_DIVISION_BY_ZERO;
  double rest = fmod(a, b), whole = (a - rest) / b - (rest && (rest < 0) != (b < 0));
  return !whole ? copysign(0, a / b) : floor(whole) + (whole - floor(whole) > 0.5);
}

/* Has the sign of a - b, or is NaN. C would round the integer first, and Python does not. */
static inline double akg_own_order(akg_own_int a, double b) {
  if ((double)a != b) return (double)a - b;
  return b >= 0x1p127 ? -1 : (double)(a - (akg_own_int)b);
}

/* The quotient rounded once: 64 bits of it by long division, and a last one for any rest. */
static inline double akg_own_true_divide(int *status, akg_own_int a, akg_own_int b) {
  if (!b) return *status = AKG_DIVISION_BY_ZERO;
  unsigned __int128 rest = a, divisor = b, quotient;
  if (a < 0) rest = -rest;
  if (b < 0) divisor = -divisor;
  int exponent = 0;
  for (quotient = rest / divisor, rest %= divisor; rest && !(quotient >> 64); exponent--) {
    quotient <<= 1, rest <<= 1;
    if (rest >= divisor) quotient++, rest -= divisor;
  }
  return ldexp((double)(quotient | (rest != 0)), exponent) * ((a < 0) != (b < 0) ? -1 : 1);
}

/* A size too large for the allocator must not wrap to one that it grants. */
static inline int64_t akg_own_bytes(akg_own_int bytes) {
  return bytes < INT64_MAX ? (int64_t)bytes : INT64_MAX - 1;
}

static inline int64_t akg_own_bits(double value) {
  int64_t word;
  memcpy(&word, &value, sizeof word);
  return word;
}

static inline double akg_own_real(int64_t word) {
  double value;
  memcpy(&value, &word, sizeof value);
  return value;
}

static inline int64_t akg_own_tasks(akg_own_int work, int64_t grain, int64_t most) {
  return work < grain ? 1 : work / grain > most ? most : (int64_t)(work / grain);
}

#ifndef AKG_OWN_CUDA
/* The pool's threads never end, so once they may exist `dlclose` must leave their code in place. */
static int32_t akg_own_run(akg_kernel kernel, int64_t *frame, int64_t tasks) {
  static _Atomic int is_pinned;
  Dl_info self;
  if (tasks > 1 && !is_pinned && dladdr(&is_pinned, &self))
    is_pinned = !!dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  return akg_run(kernel, frame, tasks);
}
#else
typedef struct {
  const char *name;
  const unsigned char *images[2];
  void *_Atomic kernels[2];
} akg_gpu;

static int akg_own_status(int cuda_status) {
  return !cuda_status ? AKG_OK : cuda_status == 2 ? AKG_OUT_OF_MEMORY : AKG_CUDA_FAILED + cuda_status;
}

/* Machine code runs within its own family of GPUs. For a later family the driver compiles PTX. */
static int akg_own_launch(const akg_queue *queue, akg_gpu *code, int64_t threads, int64_t *frame,
                          int64_t words) {
  int64_t architecture;
  int status = akg_cuda_architecture(queue->device, &architecture);
  if (status) return akg_own_status(status);
  if (architecture < AKG_OWN_CUDA) return AKG_WRONG_GPU;
  int form = architecture / 10 != AKG_OWN_CUDA / 10;
  void *library, *kernel = code->kernels[form];
  if (!kernel && !(status = akg_cuda_load(code->images[form], code->name, &library, &kernel)))
    code->kernels[form] = kernel;
  return akg_own_status(status ? status : akg_cuda_launch(queue, kernel, threads, frame, words));
}
#endif
