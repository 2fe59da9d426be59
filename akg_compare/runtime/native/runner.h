/* Runs generated kernels on this machine's cores. Shared by the Python extension and by exports. */
#ifndef AKG_RUNNER_H
#define AKG_RUNNER_H

#include <stdint.h>

enum { AKG_WORKER_STACK = 16 << 20 };

/* A kernel does part `task` of `tasks`. `frame` holds its pointers, scalars, sizes and strides. */
typedef int32_t (*akg_kernel)(int64_t *frame, int64_t task, int64_t tasks);

/* Does all of a kernel's work, and returns zero. Exports of version 1 call it by this type. */
int32_t akg_run(akg_kernel kernel, int64_t *frame, int64_t tasks);

/* Sets the most threads that a call uses. Zero reads the environment again. Returns the count. */
int akg_set_threads(int threads);

/* Caps the threads of the calling thread's own calls; zero lifts the cap. Returns the old cap. */
int akg_limit_threads(int threads);

/* Says whether this CPU has a feature, by LLVM's name: 1, 0, or -1 if it cannot be tested. */
int akg_cpu_has(const char *feature);

/* Calls a function with this much stack: the thread's own, or one from the heap. 0 if neither. */
int akg_own_stack(int64_t bytes, void (*function)(void *), void *argument);

/* Returns the cores' worth of time that the control groups listed in a file allow; 0 for any. */
long akg_own_quota(const char *groups, const char *root);

/* Returns the bytes of memory that they allow; 0 for any. */
long akg_own_memory_limit(const char *groups, const char *root);

/* Starts a detached thread that takes no signals. Returns 0 if it cannot. */
int akg_own_thread(void *(*function)(void *), void *argument, int64_t stack);

#if defined(__x86_64__)
#include <xmmintrin.h>
typedef unsigned int akg_float_state;
static inline akg_float_state akg_own_ieee_defaults(void) {
  akg_float_state saved = _mm_getcsr(), defaults = 0x1F80, flags = 0x3F;
  if ((saved & ~flags) != defaults) _mm_setcsr(defaults);
  return saved;
}
static inline void akg_own_restore_floats(akg_float_state saved) {
  if (_mm_getcsr() != saved) _mm_setcsr(saved);
}
#else
#include <fenv.h>
typedef fenv_t akg_float_state;
static inline akg_float_state akg_own_ieee_defaults(void) {
  akg_float_state saved;
  return fegetenv(&saved), fesetenv(FE_DFL_ENV), saved;
}
static inline void akg_own_restore_floats(akg_float_state saved) { fesetenv(&saved); }
#endif

#endif
