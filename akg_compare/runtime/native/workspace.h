/* Device memory for one launch at a time, whose start is zero before and after each kernel. */
#ifndef AKG_WORKSPACE_H
#define AKG_WORKSPACE_H

#include "driver.h"

/* What one list of commands holds. It starts as zeros. */
typedef struct {
  akg_span memory;
  /* Where it is kept between calls, or NULL if it is freed when the list ends. */
  struct akg_slot *slot;
} akg_workspace;

/* Makes it at least this large. Launches that took its old address must be queued already. */
int akg_workspace_reserve(akg_workspace *held, const akg_queue *queue, int64_t bytes, int is_capturing);
void akg_workspace_release(akg_workspace *held, const akg_queue *queue);

#endif
