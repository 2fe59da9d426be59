#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

enum { MAX_DEVICES = 64, INVALID_DEVICE = 101, MAJOR = 75, MINOR = 76, NO_TIMING = 2 };

/* Handles and streams are pointers, and device addresses are 64-bit integers. */
#define DRIVER_FUNCTIONS(X)                                                                     \
  X(cuInit, unsigned)                                                                           \
  X(cuGetErrorString, int, const char **)                                                       \
  X(cuDeviceGet, int *, int)                                                                    \
  X(cuDeviceGetAttribute, int *, int, int)                                                      \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                     \
  X(cuCtxPushCurrent_v2, void *)                                                                \
  X(cuCtxSynchronize, void)                                                                     \
  X(cuCtxPopCurrent_v2, void **)                                                                \
  X(cuLibraryLoadData, void **, const void *, void *, void *, unsigned, void *, void *, unsigned) \
  X(cuLibraryGetKernel, void **, void *, const char *)                                          \
  X(cuLibraryUnload, void *)                                                                    \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **)                                                                   \
  X(cuMemAlloc_v2, int64_t *, size_t)                                                           \
  X(cuMemAllocAsync, int64_t *, size_t, void *)                                                 \
  X(cuMemFree_v2, int64_t)                                                                      \
  X(cuMemFreeAsync, int64_t, void *)                                                            \
  X(cuMemsetD8Async, int64_t, unsigned char, size_t, void *)                                    \
  X(cuMemsetD2D8Async, int64_t, size_t, unsigned char, size_t, size_t, void *)                  \
  X(cuMemcpyDtoHAsync_v2, void *, int64_t, size_t, void *)                                      \
  X(cuMemcpyHtoDAsync_v2, int64_t, const void *, size_t, void *)                                \
  X(cuStreamSynchronize, void *)                                                                \
  X(cuStreamWaitEvent, void *, void *, unsigned)                                                \
  X(cuEventCreate, void **, unsigned)                                                           \
  X(cuEventRecord, void *, void *)                                                              \
  X(cuEventDestroy_v2, void *)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static atomic_int is_open;
static void *_Atomic contexts[MAX_DEVICES];

static int open_driver(void) {
  if (is_open) return 0;
  pthread_mutex_lock(&opening);
  void *driver = is_open ? NULL : dlopen("libcuda.so.1", RTLD_NOW);
  int status = driver || is_open ? 0 : AKG_NO_DRIVER;
#define FIND(name, ...) \
  if (driver && !(*(void **)&name = dlsym(driver, #name))) status = AKG_NO_DRIVER;
  DRIVER_FUNCTIONS(FIND)
  if (!status) status = cuInit(0);
  is_open = !status;
  pthread_mutex_unlock(&opening);
  return status;
}

/* The primary context is the one that torch, CuPy and the CUDA runtime use. */
static int enter(int64_t device) {
  int status = open_driver(), handle;
  if (!status && (device < 0 || device >= MAX_DEVICES)) status = INVALID_DEVICE;
  if (!status && !contexts[device]) {
    void *context;
    status = cuDeviceGet(&handle, (int)device);
    if (!status) status = cuDevicePrimaryCtxRetain(&context, handle);
    if (!status) contexts[device] = context;
  }
  return status ? status : cuCtxPushCurrent_v2(contexts[device]);
}

static int leave(int status) {
  void *context;
  cuCtxPopCurrent_v2(&context);
  return status;
}

#define STREAM ((void *)(intptr_t)queue->stream)
#define ON_DEVICE(call)                \
  int entered = enter(queue->device);  \
  return entered ? entered : leave(call)

int akg_cuda_architecture(int64_t device, int64_t *architecture) {
  int handle, major = 0, minor = 0, status = open_driver();
  if (!status) status = cuDeviceGet(&handle, (int)device);
  if (!status) status = cuDeviceGetAttribute(&major, MAJOR, handle);
  if (!status) status = cuDeviceGetAttribute(&minor, MINOR, handle);
  *architecture = 10 * major + minor;
  return status;
}

int akg_cuda_load(const void *image, const char *name, void **library, void **kernel) {
  int status = open_driver();
  if (!status) status = cuLibraryLoadData(library, image, NULL, NULL, 0, NULL, NULL, 0);
  if (!status && (status = cuLibraryGetKernel(kernel, *library, name))) cuLibraryUnload(*library);
  return status;
}

int akg_cuda_unload(void *library) { return cuLibraryUnload(library); }

int akg_cuda_launch(const akg_queue *queue, void *kernel, int64_t threads, int64_t *frame,
                    int64_t length) {
  void *parameters[length];
  for (int64_t place = 0; place < length; place++) parameters[place] = frame + place;
  ON_DEVICE(cuLaunchKernel(kernel, (unsigned)frame[length - 1], 1, 1, (unsigned)threads, 1, 1, 0,
                           STREAM, parameters, NULL));
}

int akg_cuda_allocate(const akg_queue *queue, int64_t bytes, int64_t *address) {
  size_t size = bytes ? (size_t)bytes : 1;
  ON_DEVICE(queue->stream == -1 ? cuMemAlloc_v2(address, size)
                                : cuMemAllocAsync(address, size, STREAM));
}

/* Any stream may still be using the memory, and the driver does not promise to wait for it. */
static int wait_and_free(int64_t address) {
  int status = cuCtxSynchronize();
  return status ? status : cuMemFree_v2(address);
}

int akg_cuda_free(const akg_queue *queue, int64_t address) {
  ON_DEVICE(queue->stream == -1 ? wait_and_free(address) : cuMemFreeAsync(address, STREAM));
}

/* The driver has no 64-bit pattern, so each byte of one is set as a column. */
static int set_elements(const akg_queue *queue, int64_t address, int64_t count, int64_t size, int64_t bits) {
  if (size == 1 || !bits) return cuMemsetD8Async(address, (unsigned char)bits, count * size, STREAM);
  int status = 0;
  for (int64_t byte = 0; byte < size && !status; byte++)
    status = cuMemsetD2D8Async(address + byte, size, (unsigned char)(bits >> 8 * byte), 1, count, STREAM);
  return status;
}

int akg_cuda_fill(const akg_queue *queue, int64_t address, int64_t count, int64_t size, int64_t bits) {
  ON_DEVICE(set_elements(queue, address, count, size, bits));
}

static int then_wait(const akg_queue *queue, int status) {
  return status ? status : cuStreamSynchronize(STREAM);
}

int akg_cuda_write(const akg_queue *queue, int64_t address, int64_t bytes, const void *host) {
  ON_DEVICE(then_wait(queue, bytes ? cuMemcpyHtoDAsync_v2(address, host, bytes, STREAM) : 0));
}

int akg_cuda_read(const akg_queue *queue, int64_t address, int64_t bytes, void *host) {
  ON_DEVICE(then_wait(queue, bytes ? cuMemcpyDtoHAsync_v2(host, address, bytes, STREAM) : 0));
}

static int wait_in(const akg_queue *queue, void *stream) {
  void *event;
  int status = cuEventCreate(&event, NO_TIMING);
  if (status) return status;
  status = cuEventRecord(event, STREAM);
  if (!status) status = cuStreamWaitEvent(stream, event, 0);
  cuEventDestroy_v2(event);
  return status;
}

int akg_cuda_precede(const akg_queue *queue, int64_t stream) {
  ON_DEVICE(wait_in(queue, (void *)(intptr_t)stream));
}

const char *akg_cuda_explain(int status) {
  const char *text = NULL;
  if (status == AKG_NO_DRIVER) return "no recent driver (libcuda.so.1) was found";
  return cuGetErrorString && !cuGetErrorString(status, &text) ? text : "unknown CUDA error";
}
