/* What the generated C of every export uses. */
#include "launcher.h"

#define AKG_PUBLIC __attribute__((visibility("default")))

/* A CUDA kernel: its machine code for an architecture, and its PTX. */
typedef struct {
  const char *name;
  int64_t architecture;
  const unsigned char *images[2];
  void *_Atomic loaded[2];
} akg_gpu;

/* Finds a CUDA kernel for a device. Returns a status. */
int akg_own_load(akg_gpu *code, const akg_queue *queue, akg_number *kernel);

/* Runs a list with plain memory for its arrays. */
int akg_own_launch(const int64_t *list, const akg_number *inputs, const akg_queue *queue);

/* A C caller's buffer for a result whose length the data decides. */
typedef struct {
  __typeof__(((akg_caller *)0)->allocate) allocate;
  void *data;
  int64_t *size, itemsize, alignment;
} akg_own_room;

/* Notes the elements that are needed, and gives the buffer if it has room for them, or else 0. */
int akg_own_take_room(akg_caller *room, const int64_t *request, int64_t rank, int64_t *address);
