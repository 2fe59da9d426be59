/* Runs generated kernels on this machine's cores. Shared by the Python extension and by exports. */
#ifndef AKG_RUNNER_H
#define AKG_RUNNER_H

#include <stdint.h>

/* A kernel does part `task` of `tasks`. `frame` holds its pointers, scalars, sizes and strides. */
typedef int32_t (*akg_kernel)(int64_t *frame, int64_t task, int64_t tasks);

/* Does all of a kernel's work, and returns the kernel's status: zero, unless it is an export. */
int32_t akg_run(akg_kernel kernel, int64_t *frame, int64_t tasks);

/* Does the first of `parts` parts on this thread. */
void akg_run_start(akg_kernel kernel, int64_t *frame, int64_t parts);

/* Sets the most threads that a call uses. Zero reads the environment again. Returns the count. */
int akg_set_threads(int threads);

/* Caps the threads of the calling thread's own calls; zero lifts the cap. Returns the old cap. */
int akg_limit_threads(int threads);

/* Says whether this CPU has a feature, by LLVM's name: 1, 0, or -1 if it cannot be tested. */
int akg_cpu_has(const char *feature);

#endif
