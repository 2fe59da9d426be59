/* The part of TVM's FFI that `packed.c` uses, so that an export needs none of TVM's files to build.
 * A test compares it with the headers of `tvm_ffi`. */
#include "dlpack.h"

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_INT, DL_UINT, DL_FLOAT, DL_BFLOAT = 4, DL_COMPLEX, DL_BOOL, DL_E4M3FN = 10, DL_E5M2 = 12 };
enum { FFI_NONE, FFI_INT, FFI_BOOL, FFI_FLOAT, FFI_DL_TENSOR = 7, FFI_TENSOR = 70, FFI_BIG_INT = 78 };

/* DLManagedTensor, TVMFFIAny, TVMFFIByteArray, and a TVMFFIObject that is a tensor. */
typedef struct {
  dl_tensor tensor;
  void *owner;
  void (*deleter)(void *);
} ffi_loan;

typedef struct {
  int32_t type, padding;
  union {
    int64_t integer;
    double real;
    void *pointer;
  };
} ffi_any;

typedef struct {
  const char *data;
  uint64_t size;
} ffi_bytes;

typedef struct {
  uint64_t header[3];
  dl_tensor tensor;
} ffi_tensor;

#define FFI_FUNCTIONS(X)                                              \
  X(void, ErrorSetRaisedFromCStr, const char *, const char *)         \
  X(void *, EnvGetStream, int32_t, int32_t)                           \
  X(int, TensorCreateUnsafeView, void *, const dl_tensor *, void **)  \
  X(int, TensorFromDLPack, ffi_loan *, int32_t, int32_t, void **)     \
  X(int, FunctionGetGlobal, const ffi_bytes *, void **)               \
  X(int, FunctionCall, void *, ffi_any *, int32_t, ffi_any *)         \
  X(int, ObjectDecRef, void *)                                        \
  X(ffi_bytes, BigIntGetContentByteArray, const ffi_any *)
