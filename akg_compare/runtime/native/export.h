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

/* An argument of the packed entry. A ROOM is an output whose length the data decides. */
typedef struct {
  enum { AKG_BOOL, AKG_INT, AKG_FLOAT, AKG_INPUT, AKG_OUTPUT, AKG_ROOM } role;
  /* Its name, and what it must be, for messages. */
  const char *name, *wanted;
  int rank, code, bits;
} akg_own_port;

/* The error for a status. In its text, "\1A B" stands for axis B of argument A, or with -1 its shape. */
typedef struct {
  int status;
  const char *kind, *text;
} akg_own_error;

/* What `compiler/export/packed.py` writes of a library. */
typedef struct {
  const char *name, *usage;
  int is_cuda, writes_in_place, count, numbers;
  const akg_own_port *ports;
  /* The last has status 0, and serves any other. */
  const akg_own_error *errors;
  /* It takes `numbers` inputs: those of each port, a device, a stream and `entry`. */
  const int64_t *list;
  akg_kernel entry;
  int (*has_features)(void);
} akg_own_signature;

/* A call by TVM's FFI. Returns 0, or -1 with an error raised. */
int akg_own_call_packed(const akg_own_signature *signature, const void *arguments, int32_t count, void *result);
