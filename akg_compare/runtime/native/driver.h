/* The few CUDA driver calls that launching needs. The driver is opened on first use, so nothing
 * here needs CUDA to build or to load. Each function returns 0, a CUresult, or AKG_NO_DRIVER. */
#ifndef AKG_DRIVER_H
#define AKG_DRIVER_H

#include <stdint.h>

enum { AKG_NO_DRIVER = -1, AKG_CUDA_OUT_OF_MEMORY = 2, AKG_MAX_DEVICES = 64 };

/* Where work goes. */
typedef struct {
  int64_t device, stream;
} akg_queue;

typedef struct {
  int64_t address, bytes;
} akg_span;

#ifdef Py_LIMITED_API
#pragma GCC visibility push(default)
#endif
int akg_cuda_architecture(int64_t device, int64_t *architecture);
/* A kernel is never unloaded. */
int akg_cuda_load(const void *image, const char *name, void **kernel);
/* `frame` ends in the number of blocks. */
int akg_cuda_launch(const akg_queue *queue, void *kernel, int64_t threads, int64_t *frame,
                    int64_t length);
int akg_cuda_allocate(const akg_queue *queue, int64_t bytes, int64_t *address);
/* The same, for memory that no other library is given. */
int akg_cuda_scratch(const akg_queue *queue, int64_t bytes, int64_t *address);
int akg_cuda_free(const akg_queue *queue, int64_t address);
/* Frees in the default stream, unless a capture forbids its use. */
int akg_cuda_release(int64_t device, int64_t address);
int akg_cuda_copy(const akg_queue *queue, int64_t address, int64_t bytes, int64_t source);
/* Sets `count` elements of `size` bytes. */
int akg_cuda_fill(const akg_queue *queue, int64_t address, int64_t count, int64_t size, int64_t bits);
/* Clears words of 32 bits. */
int akg_cuda_zero(const akg_queue *queue, int64_t address, int64_t words);
/* `host` must not be pinned. The driver has then taken its bytes when this returns. */
int akg_cuda_write(const akg_queue *queue, int64_t address, int64_t bytes, const void *host);
/* Waits for the stream, once. The spans' bytes are put one after another. */
int akg_cuda_read(const akg_queue *queue, const akg_span *spans, int64_t count, void *host);
/* Records an event, a new one if it is NULL. Then: query or wait, make a stream wait, destroy. */
int akg_cuda_mark(const akg_queue *queue, void **event);
int akg_cuda_query(int64_t device, void *event, int waits);
int akg_cuda_precede(int64_t device, void *event, int64_t stream);
int akg_cuda_forget(int64_t device, void *event);
/* Gives a number that no other stream will have. The stream must not be in a capture. */
int akg_cuda_stream_id(const akg_queue *queue, uint64_t *id);
/* Gives a number for the capture that the stream is in, or 0. */
int akg_cuda_capture(const akg_queue *queue, int64_t *number);
/* Gives a flag that is set when the graph being captured is destroyed. Reading it as set frees it. */
int akg_cuda_follow_graph(const akg_queue *queue, void **flag);
int akg_cuda_has_ended(void *flag);
/* Sets the thread's CUstreamCaptureMode, and returns the one that it had. */
int akg_cuda_swap_mode(int mode);
const char *akg_cuda_explain(int status);
#ifdef Py_LIMITED_API
#pragma GCC visibility pop
#endif

#endif
