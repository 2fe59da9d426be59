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
#include <stdlib.h>
#include <time.h>

#if defined(__x86_64__)
static inline void relax(void) { _mm_pause(); }
#else
static inline void relax(void) { atomic_signal_fence(memory_order_seq_cst); }
#endif

enum {
  MAX_THREADS = 256,
  /* A worker waits this long for the next call before it sleeps. */
  SPIN_NANOSECONDS = 200000,
  /* Waking a worker costs more than a lone call of fewer tasks gains from it. */
  TASKS_WORTH_WAKING = 16,
  MAY_JOIN = 1 << 30,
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
  /* MAY_JOIN while workers may join the call, plus the number that are in it. */
  atomic_int joined;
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

static void wait_for_call(unsigned seen, int may_spin) {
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
  akg_own_ieee_defaults();
  for (;;) {
    unsigned seen = pool.calls;
    int joined = pool.joined;
    while ((joined & MAY_JOIN) && !atomic_compare_exchange_weak(&pool.joined, &joined, joined + 1)) relax();
    if (joined & MAY_JOIN) {
      is_wanted = self < pool.threads;
      if (is_wanted) take_tasks(self);
      pool.joined--;
    }
    wait_for_call(seen, is_wanted);
  }
}

/* A forked child has none of the workers, and perhaps another affinity. */
static void forget_workers(void) {
  pool.joined = pool.is_busy = pool.sleepers = pool.workers = thread_count = 0;
  pthread_mutex_init(&pool.mutex, NULL);
  pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}

int akg_own_thread(void *(*function)(void *), void *argument, int64_t stack) {
  sigset_t every_signal, callers_signals;
  sigfillset(&every_signal);
  pthread_sigmask(SIG_SETMASK, &every_signal, &callers_signals);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  int error = pthread_create(&thread, &attributes, function, argument);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &callers_signals, NULL);
  return !error;
}

static void run_in_parallel(akg_kernel kernel, int64_t *frame, int64_t tasks, int threads) {
  while (pool.workers < threads - 1 && akg_own_thread(work, (void *)(intptr_t)(pool.workers + 1), AKG_WORKER_STACK)) pool.workers++;
  pool.kernel = kernel, pool.frame = frame, pool.tasks = tasks, pool.threads = threads;
  for (int thread = 0; thread < threads; thread++) {
    atomic_store_explicit(&pool.shares[thread].next, tasks * thread / threads, memory_order_relaxed);
    pool.shares[thread].end = tasks * (thread + 1) / threads;
  }
  pool.joined = MAY_JOIN;
  pool.calls++;
  if (pool.sleepers &&
      (tasks >= TASKS_WORTH_WAKING || nanoseconds() - pool.last_call < SPIN_NANOSECONDS)) {
    pthread_mutex_lock(&pool.mutex);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.mutex);
  }
  take_tasks(0);
  /* Every task is taken, so only the workers that came in need waiting for. */
  pool.joined -= MAY_JOIN;
  for (int turn = 0; pool.joined; turn++) turn < 4096 ? relax() : (void)sched_yield();
  pool.last_call = nanoseconds();
}

int32_t akg_run(akg_kernel kernel, int64_t *frame, int64_t tasks) {
  int64_t threads = tasks;
  if (tasks > 1) {
    int most = thread_count ? thread_count : akg_set_threads(0);
    if (thread_limit && thread_limit < most) most = thread_limit;
    if (threads > most) threads = most;
  }
  /* If another thread has the pool, the cores are busy already. */
  if (threads > 1 && !atomic_exchange(&pool.is_busy, 1)) {
    run_in_parallel(kernel, frame, tasks, (int)threads);
    pool.is_busy = 0;
  } else {
    kernel(frame, 0, 1);
  }
  return 0;
}

int akg_set_threads(int threads) {
  if (threads <= 0) {
    cpu_set_t cores;
    const char *setting = getenv("AKG_COMPARE_NUM_THREADS");
    long cap = (setting ? strtol(setting, NULL, 10) : 0) ?: akg_own_quota("/proc/self/cgroup", "/sys/fs/cgroup");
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
