/* The entries through which one candidate is tried: here, and by TVM's RPC server. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <tvm/ffi/c_api.h>

#include "candidate.h"

/* `problems.py` writes these numbers, and then the frame. */
typedef struct {
  int64_t at, bytes, first_element, sample_at, sample_bytes, is_allocated;
} array;

typedef struct {
  int64_t status, nanoseconds_wanted, nanoseconds_each, arena_bytes, arrays, frame_length;
} problem;

enum { OUT_OF_MEMORY = 2, PAGE = 1 << 12, HUGE_PAGE = 1 << 21, MOST_ROUNDS = 63, ROUND_NANOSECONDS = 2000000 };

static const akg_queue queue = {0, 0};

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int ascending(const void *one, const void *other) {
  return (*(int64_t *)one > *(int64_t *)other) - (*(int64_t *)one < *(int64_t *)other);
}

/* Allocates results as NumPy does, since the system's work on new pages is part of a call. */
static int call_once(const problem *task, const array *arrays, int64_t *frame) {
  char *made[task->arrays];
  int status = 0;
  for (int64_t n = 0; n < task->arrays; n++) {
    made[n] = NULL;
    if (ON_GPU || !arrays[n].is_allocated) continue;
    frame[n] = (intptr_t)(made[n] = malloc(arrays[n].bytes));
    if (!made[n]) status = OUT_OF_MEMORY;
    else if (arrays[n].bytes >= 2 * HUGE_PAGE) madvise((void *)((frame[n] | (PAGE - 1)) + 1), arrays[n].bytes - PAGE, MADV_HUGEPAGE);
  }
  if (!status) status = akg_own_entry(frame);
  for (int64_t n = 0; n < task->arrays; n++) free(made[n]);
  return status;
}

/* Sets the time of a call, from rounds that are each long enough for the clock.
 * It is their lower quartile, since other programs only ever add to it. */
static int run(problem *task, const array *arrays, int64_t arena) {
  int64_t frame[task->frame_length], times[MOST_ROUNDS], rounds = 0, calls = 1, start = now();
  memcpy(frame, arrays + task->arrays, task->frame_length * sizeof *frame);
  for (int64_t n = 0; n < task->arrays; n++) frame[n] = arena + arrays[n].at + arrays[n].first_element;
  int status = 0;
  do {
    int64_t before = now();
    for (int64_t call = 0; call < calls && !status; call++) status = call_once(task, arrays, frame);
    if (ON_GPU && !status) status = akg_cuda_read(&queue, NULL, 0, NULL);
    int64_t taken = now() - before;
    if (taken < ROUND_NANOSECONDS && !rounds && task->nanoseconds_wanted) calls *= 2;
    else times[rounds++] = taken / calls;
  } while (!status && task->nanoseconds_wanted && rounds < MOST_ROUNDS &&
           (rounds < 3 || now() - start < task->nanoseconds_wanted));
  qsort(times, rounds, sizeof *times, ascending);
  task->nanoseconds_each = rounds ? times[rounds / 4] : 0;
  return status;
}

static int run_on_device(problem *task, const array *arrays, char *host) {
  if (!ON_GPU) return run(task, arrays, (intptr_t)host);
  int64_t arena;
  int status = akg_cuda_allocate(&queue, task->arena_bytes, &arena);
  if (status) return status;
  status = akg_cuda_write(&queue, arena, task->arena_bytes, host);
  if (!status) status = run(task, arrays, arena);
  if (!status) status = akg_cuda_read(&queue, &(akg_span){arena, task->arena_bytes}, 1, host);
  akg_cuda_free(&queue, arena);
  return status;
}

/* Each array is its sample, repeated. Afterwards the sample is its start. */
AKG_PUBLIC void akg_trial(problem *task, char *samples) {
  const array *arrays = (const array *)(task + 1), *end = arrays + task->arrays;
  char *arena;
  task->status = OUT_OF_MEMORY;
  if (posix_memalign((void **)&arena, HUGE_PAGE, task->arena_bytes)) return;
  /* As NumPy does for its own arrays. */
  madvise(arena, task->arena_bytes, MADV_HUGEPAGE);
  for (const array *each = arrays; each < end; each++)
    for (int64_t done = 0, left; !each->is_allocated && (left = each->bytes - done) > 0; done += each->sample_bytes)
      memcpy(arena + each->at + done, samples + each->sample_at, left < each->sample_bytes ? left : each->sample_bytes);
  task->status = run_on_device(task, arrays, arena);
  for (const array *each = arrays; each < end; each++)
    memcpy(samples + each->sample_at, arena + each->at, each->sample_bytes);
  free(arena);
}

static void *data_of(const TVMFFIAny *tensor) {
  size_t header = tensor->type_index == kTVMFFITensor ? sizeof(TVMFFIObject) : 0;
  return ((DLTensor *)((char *)tensor->v_ptr + header))->data;
}

AKG_PUBLIC int __tvm_ffi_trial(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  akg_trial(data_of(args), data_of(args + 1));
  return 0;
}
