/* The few CUDA driver calls that launching needs. The driver is opened on first use, so nothing
 * here needs CUDA to build or to load. Each function returns 0, a CUresult, or AKG_NO_DRIVER. */
#ifndef AKG_DRIVER_H
#define AKG_DRIVER_H

#include <stdint.h>

enum { AKG_NO_DRIVER = -1, AKG_CUDA_OUT_OF_MEMORY = 2 };

/* Where work goes. A stream of -1 means none: the call waits instead. */
typedef struct {
  int64_t device, stream;
} akg_queue;

#ifdef Py_LIMITED_API
#pragma GCC visibility push(default)
#endif
int akg_cuda_architecture(int64_t device, int64_t *architecture);
int akg_cuda_load(const void *image, const char *name, void **library, void **kernel);
int akg_cuda_unload(void *library);
/* `frame` ends in the number of blocks. */
int akg_cuda_launch(const akg_queue *queue, void *kernel, int64_t threads, int64_t *frame,
                    int64_t length);
int akg_cuda_allocate(const akg_queue *queue, int64_t bytes, int64_t *address);
int akg_cuda_free(const akg_queue *queue, int64_t address);
/* Sets `count` elements of `size` bytes. */
int akg_cuda_fill(const akg_queue *queue, int64_t address, int64_t count, int64_t size, int64_t bits);
/* These two wait for the stream. */
int akg_cuda_write(const akg_queue *queue, int64_t address, int64_t bytes, const void *host);
int akg_cuda_read(const akg_queue *queue, int64_t address, int64_t bytes, void *host);
/* Makes `stream` wait for what is in the queue, without blocking the caller. */
int akg_cuda_precede(const akg_queue *queue, int64_t stream);
const char *akg_cuda_explain(int status);
#ifdef Py_LIMITED_API
#pragma GCC visibility pop
#endif

#endif
