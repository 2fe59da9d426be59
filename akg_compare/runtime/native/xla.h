/* The part of XLA's FFI that `xla.c` uses, so that building needs no jaxlib. A struct may stop
 * before XLA's does. `tests/interop/test_xla.py` checks each field against `xla/ffi/api/c_api.h`. */
#ifndef AKG_XLA_H
#define AKG_XLA_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_OLDEST_MINOR = 1 };
enum { XLA_METADATA = 1, XLA_EXECUTE = 3, XLA_STRING = 4, XLA_UNKNOWN = 2 };

typedef struct { size_t size; void *extension; int major, minor; } xla_version;
typedef struct { size_t size; xla_version version; uint32_t traits; } xla_metadata;
typedef struct xla_extension { size_t size; int type; struct xla_extension *next; xla_metadata *metadata; } xla_extension;
typedef struct { size_t size; void *extension; const char *message; int code; } xla_error_request;
typedef struct { size_t size; void *extension, *context, *stream; } xla_stream_request;
typedef struct { size_t size; void *extension, *context; int32_t device; } xla_device_request;
typedef struct { size_t size; void *extension; int dtype; void *data; int64_t rank, *shape; } xla_buffer;
typedef struct { size_t size; void *extension; int64_t count; int *types; xla_buffer **buffers; } xla_buffers;
typedef struct { const char *start; size_t length; } xla_string;
typedef struct { size_t size; void *extension; int64_t count; int *types; xla_string **names, **values; } xla_attributes;

/* Each function returns an error, or NULL. */
typedef struct {
  size_t size;
  void *extension;
  xla_version version;
  void *internal, *(*new_error)(xla_error_request *);
  void *unused[3], *(*find_stream)(xla_stream_request *);
  void *also_unused[12], *(*find_device)(xla_device_request *);
} xla_api;

typedef struct {
  size_t size;
  xla_extension *extension;
  const xla_api *api;
  void *context;
  int stage;
  xla_buffers operands, results;
  xla_attributes attributes;
} xla_frame;

#endif
