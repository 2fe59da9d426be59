/* All of the runtime that an export holds, so that it needs no other library. */
#define _GNU_SOURCE
#include "export.h"

#include "driver.c"
#include "features.c"
#include "launcher.c"
#include "limits.c"
#include "packed.c"
#include "runner.c"
#include "workspace.c"

enum { BAD_POINTER = 4, WRONG_GPU = 7, NOT_LOADED = 16 };

/* The pool's threads never end, so once they may exist `dlclose` must leave their code in place. */
static int32_t pin_and_run(akg_kernel kernel, int64_t *frame, int64_t tasks) {
  static _Atomic int is_pinned;
  Dl_info self;
  if (tasks > 1 && !is_pinned && dladdr(&is_pinned, &self))
    is_pinned = !!dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  return akg_run(kernel, frame, tasks);
}

/* Python points this at its own pool. */
AKG_PUBLIC __typeof__(akg_run) *akg_runner = pin_and_run;

/* And this at its own launcher, so that all its kernels share their workspaces. */
AKG_PUBLIC __typeof__(akg_launch_on_gpu) *akg_gpu_launcher = akg_launch_on_gpu;

/* And this at its pool of memory. */
AKG_PUBLIC const akg_memory *akg_host_memory;

int akg_own_launch(const int64_t *list, const akg_number *inputs, const akg_queue *queue) {
  if (queue) return akg_gpu_launcher(list, inputs, queue);
  int status = akg_launch(list, &(akg_caller){.inputs = inputs, .run = akg_runner, .memory = akg_host_memory});
  /* That is how a function that TVM built says that it got no memory. */
  return status < 0 ? OUT_OF_MEMORY : status;
}

/* What the loops that TVM builds take from its runtime: memory, and threads, which are ours. */
typedef struct { void *barrier; int32_t tasks; } tvm_group;
typedef int (*tvm_loop)(int task, tvm_group *, void *closure);
enum { MOST_TVM_TASKS = 256, TVM_ALIGNMENT = 64 };
static _Thread_local int64_t next_extent;

int32_t akg_own_split(int64_t extent) { return next_extent = extent, 0; }
int32_t akg_own_fail(_Atomic int32_t *flag, int32_t status) { return *flag = status, 0; }

static int32_t run_tvm_task(int64_t *frame, int64_t task, int64_t tasks) {
  if (((tvm_loop)frame[0])(task, &(tvm_group){0, tasks}, (void *)frame[1])) frame[2] = -1;
  return 0;
}

static int run_tvm_loop(tvm_loop loop, void *closure, int threads) {
  int64_t frame[] = {(intptr_t)loop, (intptr_t)closure, 0};
  akg_runner(run_tvm_task, frame, next_extent < MOST_TVM_TASKS ? next_extent : MOST_TVM_TASKS);
  return frame[2];
}

static void *allocate_for_tvm(int kind, int device, uint64_t bytes, int code, int bits) {
  void *made;
  return posix_memalign(&made, TVM_ALIGNMENT, bytes ?: 1) ? NULL : made;
}

static int free_for_tvm(int kind, int device, void *made) { return free(made), 0; }

void *__TVMBackendParallelLaunch = run_tvm_loop, *__TVMBackendAllocWorkspace = allocate_for_tvm,
     *__TVMBackendFreeWorkspace = free_for_tvm;

/* Machine code runs within its own family of GPUs. For a later family the driver compiles PTX. */
int akg_own_load(akg_gpu *code, const akg_queue *queue, akg_number *kernel) {
  int64_t architecture;
  int result = akg_cuda_architecture(queue->device, &architecture);
  if (result) return akg_cuda_status(result);
  if (architecture < code->architecture) return WRONG_GPU;
  int form = architecture / 10 != code->architecture / 10;
  void *found = code->loaded[form];
  int refusal = found ? OK : akg_refuse_capture(queue, NOT_LOADED);
  if (refusal) return refusal;
  if (!found && !(result = akg_cuda_load(code->images[form], code->name, &found)))
    code->loaded[form] = found;
  return *kernel = (intptr_t)found, akg_cuda_status(result);
}

int akg_own_take_room(akg_caller *caller, const int64_t *request, int64_t rank, int64_t *address) {
  akg_own_room *room = (akg_own_room *)caller;
  if (!room->size) return BAD_POINTER;
  int64_t offered = *room->size;
  if ((*room->size = request[0] / room->itemsize) > offered) return *address = 0, OK;
  *address = (intptr_t)room->data;
  return request[0] && (!*address || *address % room->alignment) ? BAD_POINTER : OK;
}
