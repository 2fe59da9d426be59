// A stand-in for libcuda that runs each kernel's CUDA C, compiled for the host, over its grid.
// A fortified `longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

static std::string fault;
extern "C" void emulated_fault(const char *what) { fault = what; }

#include "grid.h"
#include "memory.h"
#include "streams.h"

namespace {

constexpr int INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NO_CONTEXT = 201;
constexpr int INVALID_IMAGE = 200, WRONG_GPU = 209, NOT_READY = 600, CAPTURED_EVENT = 907;
constexpr size_t DEVICES = 2;

struct image {
  std::string bytes, library, build_command;
  long architecture;
};
struct loaded {
  void *code;
  bool is_loaded;
};

std::vector<image> images;
thread_local std::vector<void *> contexts;
std::mutex turn;
const int locks_at_fork = pthread_atfork([] { turn.lock(); }, [] { turn.unlock(); }, [] { turn.unlock(); });

}  // namespace

#define LOCKED std::lock_guard<std::mutex> held(turn)
#define IN_CONTEXT \
  LOCKED;          \
  if (contexts.empty()) return NO_CONTEXT

extern "C" {

long emulated_launches, emulated_waits, emulated_stream, emulated_device, emulated_architecture = 90;
long emulated_threads, emulated_blocks, emulated_fill_stream, emulated_waiting_stream, emulated_memory = 1L << 34;

long emulated_loads, emulated_events;
// `fills` leaves out the zeroing of a new workspace. `allocated` counts the driver's allocations.
long emulated_fills, emulated_copies, emulated_allocated, emulated_pushes, emulated_capture_queries;

const char *emulated_take_fault() {
  LOCKED;
  static std::string taken;
  taken = fault, fault = "";
  return taken.c_str();
}

void emulated_register(const char *bytes, size_t size, long architecture, const char *library,
                       const char *build_command) {
  LOCKED;
  images.push_back({std::string(bytes, size), library, build_command, architecture});
}

long emulated_contexts() { return contexts.size(); }
long emulated_workspaces() {
  LOCKED;
  return std::count_if(allocations.begin(), allocations.end(), [](auto &each) { return each.second.is_workspace; });
}
long emulated_allocations() {
  LOCKED;
  return std::count_if(allocations.begin(), allocations.end(), [](auto &each) { return !each.second.is_workspace; });
}
long emulated_backlog(void *handle) { LOCKED; return stream_of(handle).waiting.size(); }
void emulated_pause(void *handle, int is_paused) { LOCKED; streams[(long)handle].is_paused = is_paused, run_what_can_run(); }

// A library's pool, which asks nothing of the driver. A block is reused after the work that is in
// these streams when it is given back.
uint64_t emulated_pool_take(size_t size) { LOCKED; return allocate(size ?: 1); }
// What `cudaMalloc` does to the captures that are under way, when such a pool must grow.
int emulated_pool_grow() { LOCKED; return unsafe(); }
void emulated_pool_give(uint64_t address, void **handles, int count) {
  LOCKED;
  std::shared_ptr<void> block(nullptr, [=](void *) { discard(address); });
  for (int place = 0; place < count; place++) {
    stream &each = streams[(long)handles[place]];
    each.waiting.push_back({[block] {}}), each.queued++;
  }
  run_what_can_run();
}

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int status, const char **text) {
  *text = status == OUT_OF_MEMORY ? "out of memory" : "refused by the emulator";
  return 0;
}
int cuDeviceGet(int *handle, int device) { return (size_t)(*handle = device) < DEVICES ? 0 : INVALID_DEVICE; }
int cuDeviceGetAttribute(int *value, int attribute, int) {
  *value = attribute == 75 ? emulated_architecture / 10 : emulated_architecture % 10;
  return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = (void *)(device + 1L), 0; }
int cuCtxGetCurrent(void **context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
int cuCtxPushCurrent_v2(void *context) { return emulated_pushes++, contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void **context) { return *context = contexts.back(), contexts.pop_back(), 0; }

int cuCtxSynchronize() { IN_CONTEXT; return emulated_waits++, wait_for_all(); }

// Machine code runs within its family of GPUs, and PTX on any later one.
static int load(loaded **library, const image &known) {
  bool is_machine_code = known.bytes[0] == 0x7F;
  if (known.architecture > emulated_architecture) return WRONG_GPU;
  if (is_machine_code && known.architecture / 10 != emulated_architecture / 10) return WRONG_GPU;
  if (access(known.library.c_str(), F_OK) && system(known.build_command.c_str())) return INVALID_VALUE;
  void *code = dlopen(known.library.c_str(), RTLD_NOW);
  return code ? (emulated_loads++, *library = new loaded{code, true}, 0) : INVALID_VALUE;
}
int cuLibraryLoadData(loaded **library, const char *bytes, void *, void *, unsigned, void *, void *, unsigned) {
  LOCKED;
  if (int status = unsafe()) return status;
  for (const image &known : images) {
    size_t same = 0;
    while (same < known.bytes.size() && known.bytes[same] == bytes[same]) same++;
    if (same == known.bytes.size()) return load(library, known);
  }
  return INVALID_IMAGE;
}
int cuLibraryGetKernel(kernel **found, loaded *library, const char *name) {
  void *code = library->code;
  if (!dlsym(code, name)) return INVALID_VALUE;
  *found = new kernel{(void (*)(void **))dlsym(code, "run"), *(bool *)dlsym(code, "has_barriers"),
                      *(int *)dlsym(code, "parameter_count"), &library->is_loaded};
  return 0;
}
int cuLibraryUnload(loaded *library) { LOCKED; return library->is_loaded = false, unsafe(); }

int cuLaunchKernel(kernel *chosen, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void *stream, uint64_t **addresses, void **) {
  IN_CONTEXT;
  if (!blocks || blocks >= 1u << 31 || !threads || threads > MOST_THREADS) return INVALID_VALUE;
  emulated_launches++, emulated_stream = (long)stream, emulated_device = (long)contexts.back() - 1;
  emulated_threads = threads, emulated_blocks = blocks;
  // Our launcher gives each parameter a whole word.
  std::vector<uint64_t> frame;
  for (int place = 0; place < chosen->parameters; place++) frame.push_back(*addresses[place]);
  return enqueue(stream, touching(frame, [=]() mutable {
    if (!*chosen->is_loaded) return emulated_fault("a kernel that was unloaded");
    std::vector<void *> places;
    for (uint64_t &word : frame) places.push_back(&word);
    run_grid(chosen, blocks, threads, places.data());
    for (uint64_t word : frame) check_workspace(word);
    for (const auto &[address, block] : allocations) check_guards(address, block);
  }));
}

static int allocate_checked(uint64_t *address, size_t size) {
  if (!size) return INVALID_VALUE;
  return size > (size_t)emulated_memory ? OUT_OF_MEMORY : (emulated_allocated++, *address = allocate(size), 0);
}
int cuMemAlloc_v2(uint64_t *address, size_t size) { IN_CONTEXT; return unsafe() ?: allocate_checked(address, size); }
int cuMemFree_v2(uint64_t address) {
  IN_CONTEXT;
  return emulated_waits++, unsafe() ?: wait_for_all() ?: (discard(address), 0);
}

// In a capture these two make nodes, and the memory is the graph's. Each replay must free it again.
static auto &is_in_use_by_graph = *new std::map<uint64_t, bool>;
int cuMemAllocAsync(uint64_t *address, size_t size, void *stream) {
  IN_CONTEXT;
  graph *capture = stream_of(stream).capture;
  if (int status = (capture ? 0 : unsafe()) ?: check_usable(stream_of(stream)) ?: allocate_checked(address, size))
    return status;
  if (!capture) return 0;
  uint64_t at = *address;
  is_in_use_by_graph[at] = false;
  capture->owned.emplace_back(nullptr, [=](void *) { is_in_use_by_graph.erase(at), discard(at); });
  return enqueue(stream, [=] {
    if (std::exchange(is_in_use_by_graph[at], true)) emulated_fault("a graph that allocates and never frees");
  });
}
int cuMemPoolCreate(void **pool, const int *properties) { IN_CONTEXT; return *pool = (void *)(properties[3] + 1L), unsafe(); }
int cuMemPoolSetAttribute(void *, int, void *) { return 0; }
int cuMemAllocFromPoolAsync(uint64_t *address, size_t size, void *pool, void *stream) {
  return contexts.empty() || pool != contexts.back() ? INVALID_VALUE : cuMemAllocAsync(address, size, stream);
}
int cuMemHostAlloc(void **host, size_t size, unsigned) { IN_CONTEXT; return unsafe() ?: (*host = malloc(size), 0); }
int cuMemFreeAsync(uint64_t address, void *stream) {
  IN_CONTEXT;
  if (!allocations.count(address)) return INVALID_VALUE;
  graph *capture = stream_of(stream).capture;
  if (!capture) return unsafe() ?: enqueue(stream, [=] { discard(address); });
  if (!is_in_use_by_graph.count(address)) return spoil(capture, INVALID_VALUE);
  return enqueue(stream, [=] { is_in_use_by_graph[address] = false; });
}

int cuMemsetD2D8Async(char *at, size_t pitch, unsigned char byte, size_t width, size_t rows, void *stream) {
  LOCKED;
  emulated_fills++, emulated_fill_stream = (long)stream;
  return enqueue(stream, touching({(uint64_t)at}, [=] {
    for (size_t row = 0; row < rows; row++) memset(at + row * pitch, byte, width);
  }));
}
int cuMemsetD8Async(char *at, unsigned char byte, size_t size, void *stream) {
  return cuMemsetD2D8Async(at, 0, byte, size, 1, stream);
}
// The launcher uses this one for a new workspace alone.
int cuMemsetD32Async(uint64_t at, unsigned word, size_t count, void *stream) {
  LOCKED;
  make_workspace(at);
  return enqueue(stream, touching({at}, [=] { std::fill_n((unsigned *)at, count, word); }));
}
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, void *stream) {
  LOCKED;
  emulated_copies++;
  return enqueue(stream, touching({(uint64_t)to, (uint64_t)from}, [=] { memcpy(to, from, size); }));
}
// A graph would use the host's address again, long after that memory has gone.
static int copy_with_host(void *to, void *from, size_t size, void *stream) {
  if (LOCKED; stream_of(stream).capture) return emulated_fault("a graph that copies host memory"), 0;
  return cuMemcpyDtoDAsync_v2(to, from, size, stream);
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *stream) { return copy_with_host(to, from, size, stream); }
// The driver takes the bytes of memory that is not pinned before it returns.
int cuMemcpyHtoDAsync_v2(void *to, char *from, size_t size, void *stream) {
  LOCKED;
  if (stream_of(stream).capture) return emulated_fault("a graph that copies host memory"), 0;
  emulated_copies++;
  return enqueue(stream, touching({(uint64_t)to}, [=, bytes = std::string(from, size)] { bytes.copy((char *)to, size); }));
}

int cuStreamCreate(long *handle, unsigned is_non_blocking) {
  LOCKED;
  static long made = 1 << 20;
  return streams[*handle = ++made].is_blocking = !is_non_blocking, 0;
}
int cuStreamGetId(void *handle, uint64_t *id) {
  LOCKED;
  stream &chosen = stream_of(handle);
  return chosen.capture ? spoil(chosen.capture, NOT_IN_A_CAPTURE) : (*id = (uint64_t)&chosen, 0);
}
int cuStreamDestroy_v2(void *stream) { LOCKED; return stream_of(stream).is_destroyed = true, 0; }
int cuStreamSynchronize(void *stream) { LOCKED; return emulated_waits++, wait_for(stream); }

int cuEventCreate(event **made, unsigned) { IN_CONTEXT; return emulated_events++, *made = new event{}, 0; }
int cuEventDestroy_v2(event *point) { LOCKED; return emulated_events--, delete point, 0; }
int cuEventRecord(event *point, void *handle) {
  LOCKED;
  stream &chosen = stream_of(handle);
  *point = {&chosen, chosen.queued, chosen.capture ? chosen.capture->id : 0};
  return check_usable(chosen);
}
static int check_event(event *point) {
  if (!point->capture) return unsafe();
  return spoil_each(0, [=](stream &each) { return each.capture->id == point->capture; }), CAPTURED_EVENT;
}
int cuEventQuery(event *point) { LOCKED; return check_event(point) ?: has_passed(*point) ? 0 : NOT_READY; }
int cuEventSynchronize(event *point) {
  LOCKED;
  return emulated_waits++, check_event(point) ?: (run_until(*point), run_what_can_run(), 0);
}
// A real driver would draw the waiting stream into the event's capture, which must then join it.
int cuStreamWaitEvent(void *handle, event *point, unsigned) {
  LOCKED;
  emulated_waiting_stream = (long)handle;
  graph *capture = stream_of(handle).capture;
  if (capture) return point->capture == capture->id ? 0 : spoil(capture, ISOLATION);
  return point->capture ? check_event(point) : enqueue(handle, nullptr, *point);
}

int cuThreadExchangeStreamCaptureMode(int *mode) { return std::swap(*mode, capture_mode), 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) {
  LOCKED;
  static long begun;
  return stream_of(stream).capture = new graph{++begun, mode, pthread_self()}, 0;
}
int cuStreamGetCaptureInfo_v2(void *handle, int *state, long *id, graph **found, void *, void *) {
  IN_CONTEXT;
  emulated_capture_queries++;
  stream &chosen = stream_of(handle);
  for (auto &[_, each] : streams)
    if (&chosen == &streams[0] && each.capture && each.is_blocking) return IMPLICIT;
  *state = chosen.capture ? 1 + chosen.capture->is_spoilt : 0;
  if (*state == 1 && id) *id = chosen.capture->id;
  if (*state == 1 && found) *found = chosen.capture;
  return 0;
}
int cuStreamEndCapture(void *stream, graph **made) {
  LOCKED;
  *made = std::exchange(stream_of(stream).capture, nullptr);
  return (*made)->is_spoilt ? (delete std::exchange(*made, nullptr), CAPTURE_SPOILT) : 0;
}
int cuGraphGetNodes(graph *whole, void *, size_t *count) { return *count = whole->nodes.size(), 0; }
int cuGraphInstantiateWithFlags(graph **copy, graph *whole, uint64_t) { LOCKED; return *copy = new graph(*whole), 0; }
int cuGraphLaunch(graph *whole, void *stream) {
  LOCKED;
  return enqueue(stream, [copy = *whole] { for (auto &node : copy.nodes) node(); });
}
int cuGraphDestroy(graph *whole) { LOCKED; return delete whole, 0; }
int cuGraphExecDestroy(graph *whole) { return cuGraphDestroy(whole); }

using user_object = std::shared_ptr<void>;
int cuUserObjectCreate(user_object **made, void *data, void (*destroy)(void *), unsigned, unsigned) {
  return *made = new user_object(data, destroy), 0;
}
int cuUserObjectRelease(user_object *object, unsigned) { return delete object, 0; }
int cuGraphRetainUserObject(graph *whole, user_object *object, unsigned count, unsigned moves) {
  LOCKED;
  whole->owned.push_back(*object);
  return moves ? cuUserObjectRelease(object, count) : 0;
}
}
