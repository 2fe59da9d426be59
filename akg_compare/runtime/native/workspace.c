/* Keeps workspaces between calls, so that a warm launch needs no allocation and no fill.
 *
 * A list of commands takes a slot for itself, so threads that share a stream never see one another
 * grow it. A slot passes to another stream only once its last kernel has ended. */
#include "workspace.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* `ZEROED` is that of `ir/plan/commands.py`. */
enum { ZEROED = 1 << 16, SLOTS = 8, MOST_KEPT = 64 << 20, ARENA = 2 << 20, ALIGNMENT = 256, LEGACY_STREAM = 1 };
/* The default stream outlives every call, so its slot needs no event. */
#define DEFAULT_ID UINT64_MAX

typedef struct akg_slot {
  atomic_int is_taken;
  /* The id of its last stream, since a handle may be reused or be each thread's own. */
  uint64_t stream;
  akg_span memory, arena;
  void *last_use;
} akg_slot;

static akg_slot slots[AKG_MAX_DEVICES][SLOTS];
/* The process that may free the slots, or 0 if there is nothing to free or it is ending. */
static _Atomic pid_t slots_owner;

/* At exit this runs before destructors, and the driver may be gone by then. `dlclose` runs it last. */
static void leave_slots(void) { slots_owner = 0; }

/* Prefers the stream's own, then one that is idle, then an empty one. */
static akg_slot *take_slot(const akg_queue *queue) {
  uint64_t stream = DEFAULT_ID;
  if ((uint64_t)queue->stream > LEGACY_STREAM && akg_cuda_stream_id(queue, &stream)) return NULL;
  for (int choice = 0; choice < 3; choice++)
    for (akg_slot *slot = slots[queue->device]; slot < slots[queue->device] + SLOTS; slot++) {
      if (atomic_exchange(&slot->is_taken, 1)) continue;
      int fits = !slot->memory.address && !slot->arena.address ? choice == 2
                 : choice == 0 ? slot->stream == stream
                 : choice == 1 && slot->stream != DEFAULT_ID && !akg_cuda_query(queue->device, slot->last_use, 0);
      if (fits) return slot->stream = stream, slot;
      slot->is_taken = 0;
    }
  return NULL;
}

static void discard(akg_span *memory, const akg_queue *queue) {
  if (memory->address) akg_cuda_free(queue, memory->address);
  *memory = (akg_span){0};
}

static akg_slot *slot_of(akg_workspace *held, const akg_queue *queue) {
  if (!held->has_looked && (held->slot = take_slot(queue))) held->memory = held->slot->memory, held->arena = held->slot->arena;
  return held->has_looked = 1, held->slot;
}

static int allocate(akg_span *memory, const akg_queue *queue, int64_t bytes) {
  int64_t address;
  int status = akg_cuda_scratch(queue, bytes, &address);
  if (!status) *memory = (akg_span){address, bytes};
  if (!status && !slots_owner && !atomic_exchange(&slots_owner, getpid())) atexit(leave_slots);
  return status;
}

int64_t akg_workspace_carve(akg_workspace *held, const akg_queue *queue, int64_t bytes) {
  if (bytes <= 0 || bytes > ARENA - held->carved || !slot_of(held, queue)) return 0;
  if (!held->arena.address && allocate(&held->arena, queue, ARENA)) return 0;
  int64_t address = held->arena.address + held->carved;
  held->carved += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  return address;
}

int akg_workspace_reserve(akg_workspace *held, const akg_queue *queue, int64_t bytes, int is_capturing) {
  /* A graph may be replayed on any stream, so it gets memory of its own. */
  if (!is_capturing) slot_of(held, queue);
  if (bytes <= held->memory.bytes) return 0;
  discard(&held->memory, queue);
  int status = allocate(&held->memory, queue, (bytes + ZEROED - 1) / ZEROED * ZEROED);
  if (!status && (status = akg_cuda_zero(queue, held->memory.address, ZEROED / 4))) discard(&held->memory, queue);
  return status;
}

void akg_workspace_release(akg_workspace *held, const akg_queue *queue) {
  akg_slot *slot = held->slot;
  akg_span arena = held->arena;
  int is_kept = slot && (slot->stream == DEFAULT_ID || !akg_cuda_mark(queue, &slot->last_use));
  if (!is_kept || held->memory.bytes > MOST_KEPT) discard(&held->memory, queue);
  if (!is_kept) discard(&arena, queue);
  if (slot) slot->memory = held->memory, slot->arena = arena, slot->is_taken = 0;
}

#ifndef Py_LIMITED_API
/* For `dlclose` of an export. A forked child must not ask the driver. */
__attribute__((destructor)) static void free_slots(void) {
  for (int device = 0; device < AKG_MAX_DEVICES && slots_owner == getpid(); device++)
    for (akg_slot *slot = slots[device]; slot < slots[device] + SLOTS; slot++) {
      int64_t capture;
      if (!(slot->memory.address || slot->arena.address || slot->last_use) || atomic_exchange(&slot->is_taken, 1)) continue;
      if (akg_cuda_capture(&(akg_queue){device, 0}, &capture)) continue;
      if (slot->last_use) akg_cuda_precede(device, slot->last_use, 0), akg_cuda_forget(device, slot->last_use);
      discard(&slot->memory, &(akg_queue){device, 0}), discard(&slot->arena, &(akg_queue){device, 0});
    }
}
#endif
