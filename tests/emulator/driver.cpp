// A stand-in for libcuda that runs each kernel's CUDA C, compiled for the host, over its grid.
// Threads that meet at a barrier or a shuffle are fibers. Every allocation lies between guards.
// A fortified `longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr int INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NO_CONTEXT = 201;
constexpr int INVALID_IMAGE = 200, WRONG_GPU = 209;
constexpr size_t PAGE = 4096, STACK = 1 << 17, WARP = 32, MOST_THREADS = 1024, DEVICES = 2;
constexpr unsigned char UNWRITTEN = 0xA5;

struct kernel {
  void (*run)(void **);
  bool has_barriers;
};
struct image {
  std::string bytes, library, build_command;
  long architecture;
};
struct allocation {
  unsigned char *mapping;
  size_t mapped, size;
};

std::vector<image> images;
std::map<uint64_t, allocation> allocations;
thread_local std::vector<void *> contexts;
std::string fault;

enum state { NEW, RUNNING, AT_SHUFFLE, AT_BARRIER, DONE };
// Switching by `swapcontext` would cost a system call each time, so it only starts a fiber.
jmp_buf scheduler, starts[MOST_THREADS], pauses[MOST_THREADS];
state states[MOST_THREADS];
uint64_t offered[MOST_THREADS], exchanged[MOST_THREADS];
kernel *running;
void **parameters;

}  // namespace

extern "C" {

struct { unsigned x; } threadIdx, blockIdx;
long emulated_launches, emulated_waits, emulated_stream, emulated_device, emulated_architecture = 90;
long emulated_threads, emulated_blocks, emulated_fill_stream, emulated_waiting_stream, emulated_memory = 1L << 34;

void emulated_fault(const char *what) { fault = what; }

const char *emulated_take_fault() {
  static std::string taken;
  taken = fault, fault = "";
  return taken.c_str();
}

void emulated_register(const char *bytes, size_t size, long architecture, const char *library,
                       const char *build_command) {
  images.push_back({std::string(bytes, size), library, build_command, architecture});
}

static void wait_at(state where) {
  states[threadIdx.x] = where;
  if (!_setjmp(pauses[threadIdx.x])) _longjmp(scheduler, 1);
}

void __syncthreads() { wait_at(AT_BARRIER); }

uint64_t emulated_shuffle(uint64_t value, int distance) {
  offered[threadIdx.x] = value;
  wait_at(AT_SHUFFLE);
  return exchanged[threadIdx.x ^ distance];
}

static void run_thread() {
  if (_setjmp(starts[threadIdx.x])) {
    running->run(parameters);
    states[threadIdx.x] = DONE;
  }
  _longjmp(scheduler, 1);
}

static void make_fiber() {
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack.ss_size = STACK;
  fiber.uc_stack.ss_sp = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fiber.uc_link = nullptr;
  makecontext(&fiber, run_thread, 0);
  if (!_setjmp(scheduler)) setcontext(&fiber);
}

static void resume(jmp_buf place) {
  if (!_setjmp(scheduler)) _longjmp(place, 1);
}

static bool release(size_t first, size_t end, state where) {
  for (size_t thread = first; thread < end; thread++)
    if (states[thread] != where) return false;
  for (size_t thread = first; thread < end; thread++)
    states[thread] = RUNNING, exchanged[thread] = offered[thread];
  return true;
}

static void run_block_as_fibers(unsigned threads) {
  static unsigned made;
  for (; made < threads; made++) threadIdx.x = made, make_fiber();
  for (unsigned thread = 0; thread < threads; thread++) states[thread] = NEW;
  for (bool moved = true; moved;) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
      if (states[threadIdx.x] <= RUNNING) resume((states[threadIdx.x] == NEW ? starts : pauses)[threadIdx.x]);
    moved = release(0, threads, AT_BARRIER);
    for (size_t first = 0; first + WARP <= threads; first += WARP)
      moved |= release(first, first + WARP, AT_SHUFFLE);
  }
  if (!release(0, threads, DONE)) emulated_fault("threads that wait for ever at a barrier");
}

static void check_guards(uint64_t address, const allocation &block) {
  unsigned char *first = (unsigned char *)address, *end = block.mapping + block.mapped - PAGE;
  for (unsigned char *at = block.mapping + PAGE; at < end; at++) {
    if (at == first) at += block.size;
    if (at < end && *at != UNWRITTEN) return emulated_fault("a write outside an allocation");
  }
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
int cuCtxPushCurrent_v2(void *context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void **context) { return *context = contexts.back(), contexts.pop_back(), 0; }

int cuCtxSynchronize() { return contexts.empty() ? NO_CONTEXT : 0; }
long emulated_contexts() { return contexts.size(); }

// Machine code runs within its family of GPUs, and PTX on any later one.
static int load(void **library, const image &known) {
  bool is_machine_code = known.bytes[0] == 0x7F;
  if (known.architecture > emulated_architecture) return WRONG_GPU;
  if (is_machine_code && known.architecture / 10 != emulated_architecture / 10) return WRONG_GPU;
  if (access(known.library.c_str(), F_OK) && system(known.build_command.c_str())) return INVALID_VALUE;
  return (*library = dlopen(known.library.c_str(), RTLD_NOW)) ? 0 : INVALID_VALUE;
}
int cuLibraryLoadData(void **library, const char *bytes, void *, void *, unsigned, void *, void *, unsigned) {
  for (const image &known : images) {
    size_t same = 0;
    while (same < known.bytes.size() && known.bytes[same] == bytes[same]) same++;
    if (same == known.bytes.size()) return load(library, known);
  }
  return INVALID_IMAGE;
}
int cuLibraryGetKernel(void **found, void *library, const char *name) {
  if (!dlsym(library, name)) return INVALID_VALUE;
  *found = new kernel{(void (*)(void **))dlsym(library, "run"), *(bool *)dlsym(library, "has_barriers")};
  return 0;
}
int cuLibraryUnload(void *) { return 0; }

int cuLaunchKernel(kernel *chosen, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, void *stream, void **addresses, void **) {
  if (contexts.empty()) return NO_CONTEXT;
  if (!blocks || blocks >= 1u << 31 || !threads || threads > MOST_THREADS) return INVALID_VALUE;
  emulated_launches++, emulated_stream = (long)stream, emulated_device = (long)contexts.back() - 1;
  emulated_threads = threads, emulated_blocks = blocks, running = chosen, parameters = addresses;
  // Backwards, so that nothing can rely on blocks running in order.
  for (blockIdx.x = blocks; blockIdx.x--;) {
    if (chosen->has_barriers) run_block_as_fibers(threads);
    else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) chosen->run(addresses);
  }
  for (const auto &[address, block] : allocations) check_guards(address, block);
  return 0;
}

// The memory ends within 16 bytes of a page that cannot be read, so a stray read crashes.
int cuMemAlloc_v2(uint64_t *address, size_t size) {
  if (contexts.empty()) return NO_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > (size_t)emulated_memory) return OUT_OF_MEMORY;
  size_t usable = (size + 2 * PAGE - 1) / PAGE * PAGE, mapped = usable + 2 * PAGE;
  auto *mapping = (unsigned char *)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(mapping + PAGE, usable, PROT_READ | PROT_WRITE);
  memset(mapping + PAGE, UNWRITTEN, usable);
  *address = (uint64_t)(mapping + PAGE + usable - (size + 15) / 16 * 16);
  allocations[*address] = {mapping, mapped, size};
  return 0;
}
int cuMemFree_v2(uint64_t address) {
  auto found = allocations.find(address);
  if (found == allocations.end()) return INVALID_VALUE;
  munmap(found->second.mapping, found->second.mapped);
  return allocations.erase(found), 0;
}
long emulated_allocations() { return allocations.size(); }
int cuMemAllocAsync(uint64_t *address, size_t size, void *) { return cuMemAlloc_v2(address, size); }
int cuMemFreeAsync(uint64_t address, void *) { return cuMemFree_v2(address); }
int cuMemsetD8Async(void *at, unsigned char byte, size_t size, void *stream) {
  return emulated_fill_stream = (long)stream, memset(at, byte, size), 0;
}
int cuMemsetD2D8Async(char *at, size_t pitch, unsigned char byte, size_t width, size_t rows, void *stream) {
  for (size_t row = 0; row < rows; row++) cuMemsetD8Async(at + row * pitch, byte, width, stream);
  return 0;
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *) { return memcpy(to, from, size), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, void *) { return memcpy(to, from, size), 0; }
int cuStreamSynchronize(void *) { return emulated_waits++, 0; }
int cuStreamWaitEvent(void *stream, void *, unsigned) { return emulated_waiting_stream = (long)stream, 0; }
int cuEventCreate(void **, unsigned) { return 0; }
int cuEventRecord(void *, void *) { return 0; }
int cuEventDestroy_v2(void *) { return 0; }
}
