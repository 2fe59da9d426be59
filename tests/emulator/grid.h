// Runs a kernel over its grid. Threads that meet at a barrier or a shuffle are fibers.

#include <algorithm>
#include <numeric>
#include <random>

constexpr size_t STACK = 1 << 17, WARP = 32, MOST_THREADS = 1024;

struct kernel {
  void (*run)(void **);
  bool has_barriers;
  int parameters;
  const bool *is_loaded;
};

namespace {
enum state { NEW, RUNNING, AT_SHUFFLE, AT_BARRIER, DONE };
// Switching by `swapcontext` would cost a system call each time, so it only starts a fiber.
jmp_buf scheduler, starts[MOST_THREADS], pauses[MOST_THREADS];
state states[MOST_THREADS];
uint64_t offered[MOST_THREADS], exchanged[MOST_THREADS];
kernel *running;
void **parameters;
unsigned block_threads;

}  // namespace

extern "C" {

struct { unsigned x; } threadIdx, blockIdx;

static void wait_at(state where) {
  states[threadIdx.x] = where;
  if (!_setjmp(pauses[threadIdx.x])) _longjmp(scheduler, 1);
}

void __syncthreads() { wait_at(AT_BARRIER); }

int __syncthreads_or(int holds) {
  static bool votes[MOST_THREADS];
  votes[threadIdx.x] = holds;
  wait_at(AT_BARRIER);
  bool any = std::count(votes, votes + block_threads, true);
  wait_at(AT_BARRIER);
  return any;
}

// Returns what each lane of the warp gave. All 32 must take part.
const uint64_t *emulated_exchange(uint64_t value) {
  offered[threadIdx.x] = value;
  wait_at(AT_SHUFFLE);
  return exchanged + threadIdx.x / WARP * WARP;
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

// Every other block runs its threads backwards, so that a missing barrier shows either way round.
static unsigned thread_at(unsigned turn, unsigned threads) { return blockIdx.x % 2 ? threads - 1 - turn : turn; }

static void run_block_as_fibers(unsigned threads) {
  static unsigned made;
  for (; made < threads; made++) threadIdx.x = made, make_fiber();
  for (unsigned thread = 0; thread < threads; thread++) states[thread] = NEW;
  for (bool moved = true; moved;) {
    for (unsigned turn = 0; turn < threads; turn++) {
      threadIdx.x = thread_at(turn, threads);
      if (states[threadIdx.x] <= RUNNING) resume((states[threadIdx.x] == NEW ? starts : pauses)[threadIdx.x]);
    }
    moved = release(0, threads, AT_BARRIER);
    for (size_t first = 0; first + WARP <= threads; first += WARP)
      moved |= release(first, first + WARP, AT_SHUFFLE);
  }
  if (!release(0, threads, DONE)) emulated_fault("threads that wait for ever at a barrier");
}

static void run_grid(kernel *chosen, unsigned blocks, unsigned threads, void **addresses) {
  running = chosen, parameters = addresses, block_threads = threads;
  // Another order for each launch, and the same in each run of a test.
  static std::mt19937 random;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (unsigned block : order) {
    blockIdx.x = block;
    if (chosen->has_barriers) run_block_as_fibers(threads);
    else for (unsigned turn = 0; turn < threads; turn++) threadIdx.x = thread_at(turn, threads), chosen->run(addresses);
  }
}
}
