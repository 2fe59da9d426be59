#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_DEVICES = 64, INVALID_DEVICE = 101, MAJOR = 75, MINOR = 76, NO_TIMING = 2 };
enum { RELAXED = 2, CAPTURE_ACTIVE = 1, CAPTURE_SPOILT = 901, NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };

/* Handles and streams are pointers, and device addresses are 64-bit integers. */
#define DRIVER_FUNCTIONS(X)                                                                     \
  X(cuInit, unsigned)                                                                           \
  X(cuGetErrorString, int, const char **)                                                       \
  X(cuDeviceGet, int *, int)                                                                    \
  X(cuDeviceGetAttribute, int *, int, int)                                                      \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                     \
  X(cuCtxPushCurrent_v2, void *)                                                                \
  X(cuCtxPopCurrent_v2, void **)                                                                \
  X(cuLibraryLoadData, void **, const void *, void *, void *, unsigned, void *, void *, unsigned) \
  X(cuLibraryGetKernel, void **, void *, const char *)                                          \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **)                                                                   \
  X(cuMemAllocAsync, int64_t *, size_t, void *)                                                 \
  X(cuMemFreeAsync, int64_t, void *)                                                            \
  X(cuMemsetD8Async, int64_t, unsigned char, size_t, void *)                                    \
  X(cuMemsetD2D8Async, int64_t, size_t, unsigned char, size_t, size_t, void *)                  \
  X(cuMemcpyDtoHAsync_v2, void *, int64_t, size_t, void *)                                      \
  X(cuMemcpyHtoDAsync_v2, int64_t, const void *, size_t, void *)                                \
  X(cuStreamSynchronize, void *)                                                                \
  X(cuStreamWaitEvent, void *, void *, unsigned)                                                \
  X(cuEventCreate, void **, unsigned)                                                           \
  X(cuEventRecord, void *, void *)                                                              \
  X(cuMemcpyDtoDAsync_v2, int64_t, int64_t, size_t, void *)                                     \
  X(cuThreadExchangeStreamCaptureMode, int *)                                                   \
  X(cuStreamGetCaptureInfo_v2, void *, int *, uint64_t *, void **, void *, void *)              \
  X(cuUserObjectCreate, void **, void *, void (*)(void *), unsigned, unsigned)                  \
  X(cuUserObjectRelease, void *, unsigned)                                                      \
  X(cuGraphRetainUserObject, void *, void *, unsigned, unsigned)                                \
  X(cuEventQuery, void *)                                                                       \
  X(cuEventSynchronize, void *)                                                                 \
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

int akg_cuda_swap_mode(int mode) {
  if (is_open) cuThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

static int leave(int status, int mode) {
  void *context;
  akg_cuda_swap_mode(mode);
  cuCtxPopCurrent_v2(&context);
  return status;
}

/* By default, waiting or allocating ends a capture on any other stream. Callers see to their own. */
#define ON(device, call)                    \
  int entered = enter(device);              \
  if (entered) return entered;              \
  int mode = akg_cuda_swap_mode(RELAXED);   \
  return leave(call, mode)
#define ON_DEVICE(call) ON(queue->device, call)
#define STREAM ((void *)(intptr_t)queue->stream)

int akg_cuda_architecture(int64_t device, int64_t *architecture) {
  int handle, major = 0, minor = 0, status = open_driver();
  if (!status) status = cuDeviceGet(&handle, (int)device);
  if (!status) status = cuDeviceGetAttribute(&major, MAJOR, handle);
  if (!status) status = cuDeviceGetAttribute(&minor, MINOR, handle);
  *architecture = 10 * major + minor;
  return status;
}

int akg_cuda_load(const void *image, const char *name, void **kernel) {
  void *library;
  int status = open_driver(), mode = akg_cuda_swap_mode(RELAXED);
  if (!status) status = cuLibraryLoadData(&library, image, NULL, NULL, 0, NULL, NULL, 0);
  if (!status) status = cuLibraryGetKernel(kernel, library, name);
  return akg_cuda_swap_mode(mode), status;
}

int akg_cuda_launch(const akg_queue *queue, void *kernel, int64_t threads, int64_t *frame,
                    int64_t length) {
  void *parameters[length];
  for (int64_t place = 0; place < length; place++) parameters[place] = frame + place;
  ON_DEVICE(cuLaunchKernel(kernel, (unsigned)frame[length - 1], 1, 1, (unsigned)threads, 1, 1, 0,
                           STREAM, parameters, NULL));
}

static int find_capture(const akg_queue *queue, int64_t *number, void **graph) {
  int state = 0;
  uint64_t id = 0;
  int status = cuStreamGetCaptureInfo_v2(STREAM, &state, &id, graph, NULL, NULL);
  *number = !status && state == CAPTURE_ACTIVE ? id + 1 : 0;
  return status ? status : state > CAPTURE_ACTIVE ? CAPTURE_SPOILT : 0;
}

int akg_cuda_capture(const akg_queue *queue, int64_t *number) {
  ON_DEVICE(find_capture(queue, number, NULL));
}

/* The driver calls it on a thread of its own, where it may neither block nor use CUDA. */
static void note_end(void *sign) { *(atomic_int *)sign = 1; }

static int attach_sign(const akg_queue *queue, void **sign) {
  int64_t number;
  void *graph = NULL, *object;
  int status = find_capture(queue, &number, &graph);
  if (status) return status;
  if (!(*sign = calloc(1, sizeof(atomic_int)))) return AKG_CUDA_OUT_OF_MEMORY;
  if ((status = cuUserObjectCreate(&object, *sign, note_end, 1, NO_DESTRUCTOR_SYNC))) free(*sign);
  else if ((status = cuGraphRetainUserObject(graph, object, 1, MOVE))) cuUserObjectRelease(object, 1);
  return status;
}

int akg_cuda_follow_graph(const akg_queue *queue, void **sign) { ON_DEVICE(attach_sign(queue, sign)); }

int akg_cuda_has_ended(void *sign) { return *(atomic_int *)sign ? (free(sign), 1) : 0; }

int akg_cuda_allocate(const akg_queue *queue, int64_t bytes, int64_t *address) {
  ON_DEVICE(cuMemAllocAsync(address, bytes ? (size_t)bytes : 1, STREAM));
}

int akg_cuda_free(const akg_queue *queue, int64_t address) { ON_DEVICE(cuMemFreeAsync(address, STREAM)); }

/* Asking fails harmlessly while a blocking stream is captured, where freeing would end the capture. */
int akg_cuda_release(int64_t device, int64_t address) {
  int64_t number;
  ON(device, find_capture(&(akg_queue){device, 0}, &number, NULL) ?: cuMemFreeAsync(address, NULL));
}

int akg_cuda_copy(const akg_queue *queue, int64_t address, int64_t bytes, int64_t source) {
  ON_DEVICE(bytes ? cuMemcpyDtoDAsync_v2(address, source, bytes, STREAM) : 0);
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

static int record(const akg_queue *queue, void **event) {
  int status = cuEventCreate(event, NO_TIMING);
  if (!status && (status = cuEventRecord(*event, STREAM))) cuEventDestroy_v2(*event);
  return status;
}

int akg_cuda_mark(const akg_queue *queue, void **event) { ON_DEVICE(record(queue, event)); }

int akg_cuda_query(int64_t device, void *event, int waits) {
  ON(device, waits ? cuEventSynchronize(event) : cuEventQuery(event));
}

int akg_cuda_precede(int64_t device, void *event, int64_t stream) {
  ON(device, cuStreamWaitEvent((void *)(intptr_t)stream, event, 0));
}

int akg_cuda_forget(int64_t device, void *event) { ON(device, cuEventDestroy_v2(event)); }

const char *akg_cuda_explain(int status) {
  const char *text = NULL;
  if (status == AKG_NO_DRIVER) return "no recent driver (libcuda.so.1) was found";
  return cuGetErrorString && !cuGetErrorString(status, &text) ? text : "unknown CUDA error";
}
