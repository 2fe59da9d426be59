/* A thread pool that survives fork, leaves affinity alone and sleeps when idle.
 *
 * TVM's own pool does none of these, and a program that uses an export does not have it.
 */
#define _GNU_SOURCE
#include "runner.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
typedef unsigned int float_state;
#define DEFAULT_MXCSR 0x1F80
static inline void relax(void) { _mm_pause(); }
static inline void use_ieee_defaults(float_state *saved) {
  *saved = _mm_getcsr();
  if ((*saved & ~0x3Fu) != DEFAULT_MXCSR) _mm_setcsr(DEFAULT_MXCSR);
}
static inline void restore_floats(const float_state *saved) {
  if (_mm_getcsr() != *saved) _mm_setcsr(*saved);
}
#else
#include <fenv.h>
typedef fenv_t float_state;
static inline void relax(void) { atomic_signal_fence(memory_order_seq_cst); }
static inline void use_ieee_defaults(float_state *saved) {
  fegetenv(saved);
  fesetenv(FE_DFL_ENV);
}
static inline void restore_floats(const float_state *saved) { fesetenv(saved); }
#endif

enum {
  MAX_THREADS = 256,
  /* A worker waits this long for the next call before it sleeps. */
  SPIN_NANOSECONDS = 200000,
  /* Waking a worker costs more than a lone call of fewer tasks gains from it. */
  TASKS_WORTH_WAKING = 16,
  DOOR_OPEN = 1 << 30,
};

/* Each thread starts on its own share, so that repeated calls find their data in its cache. */
typedef struct {
  _Alignas(64) atomic_llong next;
  int64_t end;
} share;

typedef struct {
  akg_kernel kernel;
  int64_t *frame;
  int64_t tasks;
  int threads;
  atomic_uint calls;
  /* DOOR_OPEN while workers may join the call, plus the number that are in it. */
  atomic_int door;
  _Alignas(64) atomic_int is_busy;
  atomic_int sleepers;
  int workers;
  int64_t last_call;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
  share shares[MAX_THREADS];
} thread_pool;

static thread_pool pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
static atomic_int thread_count;
static _Thread_local int thread_limit;

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void take_tasks(int self) {
  for (int turn = 0; turn < pool.threads; turn++) {
    share *from = &pool.shares[(self + turn) % pool.threads];
    while (atomic_load_explicit(&from->next, memory_order_relaxed) < from->end) {
      int64_t task = atomic_fetch_add(&from->next, 1);
      if (task < from->end) pool.kernel(pool.frame, task, pool.tasks);
    }
  }
}

static void await_call(unsigned seen, int may_spin) {
  for (int64_t until = nanoseconds() + SPIN_NANOSECONDS; may_spin && nanoseconds() < until;) {
    for (int turn = 0; turn < 64; turn++, relax())
      if (pool.calls != seen) return;
  }
  pthread_mutex_lock(&pool.mutex);
  pool.sleepers++;
  while (pool.calls == seen) pthread_cond_wait(&pool.wake, &pool.mutex);
  pool.sleepers--;
  pthread_mutex_unlock(&pool.mutex);
}

static _Noreturn void *work(void *number) {
  int self = (int)(intptr_t)number, is_wanted = 1;
  float_state inherited;
  use_ieee_defaults(&inherited);
  for (;;) {
    unsigned seen = pool.calls;
    int door = pool.door;
    while ((door & DOOR_OPEN) && !atomic_compare_exchange_weak(&pool.door, &door, door + 1)) relax();
    if (door & DOOR_OPEN) {
      is_wanted = self < pool.threads;
      if (is_wanted) take_tasks(self);
      pool.door--;
    }
    await_call(seen, is_wanted);
  }
}

/* A forked child has none of the workers, and perhaps another affinity. */
static void forget_workers(void) {
  pool.door = pool.is_busy = pool.sleepers = pool.workers = thread_count = 0;
  pthread_mutex_init(&pool.mutex, NULL);
  pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}

static void hire(int workers) {
  sigset_t every_signal, callers_signals;
  sigfillset(&every_signal);
  pthread_sigmask(SIG_SETMASK, &every_signal, &callers_signals);
  for (pthread_t thread; pool.workers < workers; pool.workers++) {
    if (pthread_create(&thread, NULL, work, (void *)(intptr_t)(pool.workers + 1))) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &callers_signals, NULL);
}

static void share_out(akg_kernel kernel, int64_t *frame, int64_t tasks, int threads) {
  if (pool.workers < threads - 1) hire(threads - 1);
  pool.kernel = kernel, pool.frame = frame, pool.tasks = tasks, pool.threads = threads;
  for (int thread = 0; thread < threads; thread++) {
    atomic_store_explicit(&pool.shares[thread].next, tasks * thread / threads, memory_order_relaxed);
    pool.shares[thread].end = tasks * (thread + 1) / threads;
  }
  pool.door = DOOR_OPEN;
  pool.calls++;
  if (pool.sleepers &&
      (tasks >= TASKS_WORTH_WAKING || nanoseconds() - pool.last_call < SPIN_NANOSECONDS)) {
    pthread_mutex_lock(&pool.mutex);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.mutex);
  }
  take_tasks(0);
  /* Every task is taken, so only the workers that came in need waiting for. */
  pool.door -= DOOR_OPEN;
  for (int turn = 0; pool.door; turn++) turn < 4096 ? relax() : (void)sched_yield();
  pool.last_call = nanoseconds();
}

int32_t akg_run(akg_kernel kernel, int64_t *frame, int64_t tasks) {
  int32_t status = 0;
  int64_t threads = tasks;
  float_state callers_floats;
  if (tasks > 1) {
    int most = thread_count ? thread_count : akg_set_threads(0);
    if (thread_limit && thread_limit < most) most = thread_limit;
    if (threads > most) threads = most;
  }
  use_ieee_defaults(&callers_floats);
  /* If another thread has the pool, the cores are busy already. */
  if (threads > 1 && !atomic_exchange(&pool.is_busy, 1)) {
    share_out(kernel, frame, tasks, (int)threads);
    pool.is_busy = 0;
  } else {
    status = kernel(frame, 0, 1);
  }
  restore_floats(&callers_floats);
  return status;
}

void akg_run_start(akg_kernel kernel, int64_t *frame, int64_t parts) {
  float_state callers_floats;
  use_ieee_defaults(&callers_floats);
  kernel(frame, 0, parts);
  restore_floats(&callers_floats);
}

/* A container may see every core of its host and still be given the time of only a few. */
static long cores_of_quota(void) {
  long quota = 0, period = 0;
  FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (!limit) return 0;
  int is_limited = fscanf(limit, "%ld %ld", &quota, &period) == 2 && period > 0;
  fclose(limit);
  return is_limited ? (quota + period - 1) / period : 0;
}

int akg_set_threads(int threads) {
  if (threads <= 0) {
    cpu_set_t cores;
    const char *setting = getenv("AKG_COMPARE_NUM_THREADS");
    long cap = setting && *setting ? strtol(setting, NULL, 10) : cores_of_quota();
    threads = sched_getaffinity(0, sizeof cores, &cores) ? MAX_THREADS : CPU_COUNT(&cores);
    if (cap > 0 && cap < threads) threads = (int)cap;
  }
  return thread_count = threads < MAX_THREADS ? threads : MAX_THREADS;
}

int akg_limit_threads(int threads) {
  int previous = thread_limit;
  thread_limit = threads > 0 ? threads : 0;
  return previous;
}
