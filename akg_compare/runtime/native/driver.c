#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_DEVICE = 101, MAJOR = 75, MINOR = 76, NO_TIMING = 2 };
enum { RELAXED = 2, CAPTURE_ACTIVE = 1, CAPTURE_INVALIDATED = 901, NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
enum { PORTABLE = 1, PINNED = 1, ON_A_DEVICE = 1, RELEASE_THRESHOLD = 4 };
enum { STAGES = 16, STAGE_BYTES = 1 << 16, POOL_KEEPS = 256 << 20 };

/* An export may be unloaded, so it keeps no pool and no pinned memory of its own. */
#ifdef Py_LIMITED_API
enum { STAYS_LOADED = 1 };
#else
enum { STAYS_LOADED = 0 };
#endif

/* Handles and streams are pointers, and device addresses are 64-bit integers. */
#define DRIVER_FUNCTIONS(X)                                                                     \
  X(cuInit, unsigned)                                                                           \
  X(cuGetErrorString, int, const char **)                                                       \
  X(cuDeviceGet, int *, int)                                                                    \
  X(cuDeviceGetAttribute, int *, int, int)                                                      \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                     \
  X(cuCtxGetCurrent, void **)                                                                   \
  X(cuCtxPushCurrent_v2, void *)                                                                \
  X(cuCtxPopCurrent_v2, void **)                                                                \
  X(cuLibraryLoadData, void **, const void *, void *, void *, unsigned, void *, void *, unsigned) \
  X(cuLibraryGetKernel, void **, void *, const char *)                                          \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **)                                                                   \
  X(cuMemAllocAsync, int64_t *, size_t, void *)                                                 \
  X(cuMemPoolCreate, void **, const void *)                                                     \
  X(cuMemPoolSetAttribute, void *, int, void *)                                                 \
  X(cuMemAllocFromPoolAsync, int64_t *, size_t, void *, void *)                                 \
  X(cuMemHostAlloc, void **, size_t, unsigned)                                                  \
  X(cuMemsetD32Async, int64_t, unsigned, size_t, void *)                                        \
  X(cuStreamGetId, void *, uint64_t *)                                                          \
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
static void *_Atomic contexts[AKG_MAX_DEVICES], *_Atomic pools[AKG_MAX_DEVICES];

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
static int enter(int64_t device, int *is_pushed) {
  int status = open_driver(), handle;
  void *current = NULL;
  if (!status && (device < 0 || device >= AKG_MAX_DEVICES)) status = INVALID_DEVICE;
  if (!status && !contexts[device]) {
    void *context;
    status = cuDeviceGet(&handle, (int)device);
    if (!status) status = cuDevicePrimaryCtxRetain(&context, handle);
    if (!status) contexts[device] = context;
  }
  if (status || (!cuCtxGetCurrent(&current) && current == contexts[device])) return status;
  return *is_pushed = 1, cuCtxPushCurrent_v2(contexts[device]);
}

int akg_cuda_swap_mode(int mode) {
  if (is_open) cuThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

static int leave(int status, int is_pushed) {
  void *context;
  if (is_pushed) cuCtxPopCurrent_v2(&context);
  return status;
}

static int restore_mode(int status, int mode) { return akg_cuda_swap_mode(mode), status; }

#define ENTER(device)                                    \
  int is_pushed = 0, entered = enter(device, &is_pushed); \
  if (entered) return entered
/* For what only adds to a stream, and so concerns no other stream's capture. */
#define IN_STREAM(call) \
  ENTER(queue->device); \
  return leave(call, is_pushed)
/* By default, waiting or allocating ends a capture on any other stream. Callers check their own stream. */
#define ON(device, call)                  \
  ENTER(device);                          \
  int mode = akg_cuda_swap_mode(RELAXED); \
  return leave(restore_mode(call, mode), is_pushed)
#define ON_DEVICE(call) ON(queue->device, call)
#define STREAM ((void *)(intptr_t)queue->stream)

int akg_cuda_architecture(int64_t device, int64_t *architecture) {
  static atomic_int known[AKG_MAX_DEVICES];
  if (device < 0 || device >= AKG_MAX_DEVICES) return open_driver() ?: INVALID_DEVICE;
  if ((*architecture = known[device])) return 0;
  int handle, major = 0, minor = 0, status = open_driver();
  if (!status) status = cuDeviceGet(&handle, (int)device);
  if (!status) status = cuDeviceGetAttribute(&major, MAJOR, handle);
  if (!status) status = cuDeviceGetAttribute(&minor, MINOR, handle);
  if (!status) known[device] = *architecture = 10 * major + minor;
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
  IN_STREAM(cuLaunchKernel(kernel, (unsigned)frame[length - 1], 1, 1, (unsigned)threads, 1, 1, 0,
                           STREAM, parameters, NULL));
}

static int find_capture(const akg_queue *queue, int64_t *number, void **graph) {
  int state = 0;
  uint64_t id = 0;
  int status = cuStreamGetCaptureInfo_v2(STREAM, &state, &id, graph, NULL, NULL);
  *number = !status && state == CAPTURE_ACTIVE ? id + 1 : 0;
  return status ? status : state > CAPTURE_ACTIVE ? CAPTURE_INVALIDATED : 0;
}

int akg_cuda_capture(const akg_queue *queue, int64_t *number) {
  IN_STREAM(find_capture(queue, number, NULL));
}

/* The driver calls it on a thread of its own, where it may neither block nor use CUDA. */
static void note_end(void *flag) { *(atomic_int *)flag = 1; }

static int attach_end_flag(const akg_queue *queue, void **flag) {
  int64_t number;
  void *graph = NULL, *object;
  int status = find_capture(queue, &number, &graph);
  if (status) return status;
  if (!(*flag = calloc(1, sizeof(atomic_int)))) return AKG_CUDA_OUT_OF_MEMORY;
  if ((status = cuUserObjectCreate(&object, *flag, note_end, 1, NO_DESTRUCTOR_SYNC))) free(*flag);
  else if ((status = cuGraphRetainUserObject(graph, object, 1, MOVE))) cuUserObjectRelease(object, 1);
  return status;
}

int akg_cuda_follow_graph(const akg_queue *queue, void **flag) { ON_DEVICE(attach_end_flag(queue, flag)); }

int akg_cuda_has_ended(void *flag) { return *(atomic_int *)flag ? (free(flag), 1) : 0; }

/* The device's default pool gives its memory back at every wait, and mapping it again is slow. */
static int allocate_from_pool(const akg_queue *queue, int64_t bytes, int64_t *address) {
  int status = 0;
  if (!pools[queue->device]) {
    pthread_mutex_lock(&opening);
    /* A CUmemPoolProps, whose other fields are zero. */
    _Alignas(8) int32_t properties[32] = {PINNED, 0, ON_A_DEVICE, (int32_t)queue->device};
    void *pool = pools[queue->device];
    if (!pool && !(status = cuMemPoolCreate(&pool, properties))) {
      status = cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &(uint64_t){POOL_KEEPS});
      pools[queue->device] = pool;
    }
    pthread_mutex_unlock(&opening);
  }
  return status ?: cuMemAllocFromPoolAsync(address, bytes, pools[queue->device], STREAM);
}

int akg_cuda_scratch(const akg_queue *queue, int64_t bytes, int64_t *address) {
  if (!STAYS_LOADED || !bytes) return akg_cuda_allocate(queue, bytes, address);
  ON_DEVICE(allocate_from_pool(queue, bytes, address));
}

int akg_cuda_zero(const akg_queue *queue, int64_t address, int64_t words) {
  IN_STREAM(cuMemsetD32Async(address, 0, words, STREAM));
}

int akg_cuda_stream_id(const akg_queue *queue, uint64_t *id) { IN_STREAM(cuStreamGetId(STREAM, id)); }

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
  IN_STREAM(set_elements(queue, address, count, size, bits));
}

int akg_cuda_write(const akg_queue *queue, int64_t address, int64_t bytes, const void *host) {
  ON_DEVICE(bytes ? cuMemcpyHtoDAsync_v2(address, host, bytes, STREAM) : 0);
}

/* Pinned memory, in a stage for each thread that is reading. A copy to any other memory waits. */
static char *_Atomic stages;
static atomic_int is_staging[STAGES];

static int take_stage(void) {
  if (STAYS_LOADED && !stages) {
    void *made;
    pthread_mutex_lock(&opening);
    if (!stages && !cuMemHostAlloc(&made, STAGES * STAGE_BYTES, PORTABLE)) stages = made;
    pthread_mutex_unlock(&opening);
  }
  for (int stage = 0; stages && stage < STAGES; stage++)
    if (!atomic_exchange(is_staging + stage, 1)) return stage;
  return -1;
}

static int gather(const akg_queue *queue, const akg_span *spans, int64_t count, char *host) {
  int64_t total = 0;
  for (int64_t index = 0; index < count; index++) total += spans[index].bytes;
  int stage = total <= STAGE_BYTES ? take_stage() : -1, status = 0;
  char *start = stage < 0 ? host : stages + stage * STAGE_BYTES, *end = start;
  for (int64_t index = 0; index < count && !status;) {
    akg_span run = spans[index++];
    while (index < count && spans[index].address == run.address + run.bytes) run.bytes += spans[index++].bytes;
    if (run.bytes) status = cuMemcpyDtoHAsync_v2(end, run.address, run.bytes, STREAM);
    end += run.bytes;
  }
  /* Also after a failure, since earlier copies may be under way. */
  int waited = cuStreamSynchronize(STREAM);
  if (stage >= 0 && !status && !waited) memcpy(host, start, total);
  if (stage >= 0) is_staging[stage] = 0;
  return status ?: waited;
}

int akg_cuda_read(const akg_queue *queue, const akg_span *spans, int64_t count, void *host) {
  ON_DEVICE(gather(queue, spans, count, host));
}

static int record(const akg_queue *queue, void **event) {
  int status = *event ? 0 : cuEventCreate(event, NO_TIMING);
  if (!status && (status = cuEventRecord(*event, STREAM))) cuEventDestroy_v2(*event), *event = NULL;
  return status;
}

int akg_cuda_mark(const akg_queue *queue, void **event) { IN_STREAM(record(queue, event)); }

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
