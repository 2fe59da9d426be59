/* Device memory for one launch at a time, whose start is zero before and after each kernel,
 * and an arena for the small intermediate arrays of one list. */
#ifndef AKG_WORKSPACE_H
#define AKG_WORKSPACE_H

#include "driver.h"

/* What one list of commands holds. It starts as zeros. */
typedef struct {
  akg_span memory, arena;
  int64_t carved;
  int has_looked;
  /* Where it is kept between calls, or NULL if it is freed when the list ends. */
  struct akg_slot *slot;
} akg_workspace;

/* Makes it at least this large. Launches that took its old address must be queued already. */
int akg_workspace_reserve(akg_workspace *held, const akg_queue *queue, int64_t bytes, int is_capturing);
/* Gives bytes that last until the release, or 0 if they must be allocated. Not in a capture. */
int64_t akg_workspace_carve(akg_workspace *held, const akg_queue *queue, int64_t bytes);
static inline int akg_workspace_holds(const akg_workspace *held, int64_t address) {
  return (uint64_t)(address - held->arena.address) < (uint64_t)held->arena.bytes;
}
void akg_workspace_release(akg_workspace *held, const akg_queue *queue);

#endif
