/* Runs a list of commands from `ir/plan/commands.py`: for calls from Python, exports and the tuner. */
#ifndef AKG_LAUNCHER_H
#define AKG_LAUNCHER_H

#include "driver.h"
#include "runner.h"

/* Wide enough for every size, and for a Python integer on its way to any dtype. */
typedef __int128 akg_number;

/* A source of host memory. */
typedef struct {
  void *(*take)(int64_t bytes);
  void (*give_back)(void *start, int64_t bytes);
} akg_memory;

/* That of `pool.c`, which an export does not hold. */
extern const akg_memory akg_pool;

typedef struct akg_caller akg_caller;
struct akg_caller {
  /* Makes an array, given its bytes, its number, then `rank` sizes and strides. Returns a status.
   * With none, arrays are plain memory that is freed when the list ends. Stored exports call it
   * for a result whose length they find, so it stays first and as it is. */
  int (*allocate)(akg_caller *, const int64_t *request, int64_t rank, int64_t *address);
  /* The list's inputs. With `has_scalars`, its scalars follow and are not worked out. */
  const akg_number *inputs;
  int has_scalars;
  /* The GPU to work on, or NULL for the CPU. */
  const akg_queue *queue;
  /* Whether its stream is known not to be in a capture. */
  int is_eager;
  /* Whether small arrays share one kept block, and how many of the arrays are results, which do not. */
  int carves;
  int64_t results;
  /* If set, it is called before each launch. */
  void (*before_launch)(akg_caller *);
  /* If set, it takes the place of `akg_run`. */
  __typeof__(akg_run) *run;
  /* If set, it takes the place of `malloc` for the list's own arrays. */
  const akg_memory *memory;
};

/* Returns one of the statuses of `ir/plan/commands.py`. */
int akg_launch(const int64_t *list, akg_caller *caller);

/* Runs an export's list. Stored exports call it by this type. */
int akg_launch_on_gpu(const int64_t *list, const akg_number *inputs, const akg_queue *queue);

/* Returns the status that stands for a result of `driver.h`. */
int akg_cuda_status(int result);

/* Returns `status` if the stream is being captured into a graph. */
int akg_refuse_capture(const akg_queue *queue, int status);

/* Asks for huge pages, as NumPy does: faulting in small ones takes longer than most kernels. */
void *akg_own_huge_pages(void *start, int64_t bytes);

static inline int64_t akg_own_bits(double real) {
  return (union { double real; int64_t bits; }){real}.bits;
}

#endif
