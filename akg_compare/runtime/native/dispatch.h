#ifndef AKG_DISPATCH_H
#define AKG_DISPATCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL akg_numpy_api
#ifndef AKG_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "dlpack.h"
#include "driver.h"

/* A call with a longer key is looked up in Python each time. */
enum { KEY_LENGTH = 512, GEOMETRY_LENGTH = 256, OPERANDS_ON_STACK = 12, HOST = -1 };

/* A NumPy array or a tensor as DLPack would describe it, but with strides in bytes; or a scalar. */
typedef struct {
  PyObject *object;
  /* What the description holds on to: a tensor's storage, or what stands for a NumPy scalar. */
  PyObject *owned;
  char *data;
  const npy_intp *shape, *strides;
  /* All that a key says of it apart from its axes, or 0 if Python must look at it. */
  uint32_t kind;
  int rank, itemsize, type;
  bool is_array, is_tensor, is_dense;
} akg_operand;

/* `operands[0]` is `out`. */
typedef struct {
  akg_operand *operands;
  Py_ssize_t count;
  /* The first tensor, if there is one, and the GPU that they are on, or HOST. */
  PyObject *tensor;
  int device, axes_used;
  akg_operand few[OPERANDS_ON_STACK];
  npy_intp axes[GEOMETRY_LENGTH];
} akg_call;

/* The size and the stride of each axis of each array, in turn. */
typedef struct {
  int count;
  int64_t numbers[GEOMETRY_LENGTH];
} akg_geometry;

static inline PyArrayObject *as_array(PyObject *object) {
  return PyArray_CheckExact(object) ? (PyArrayObject *)object : NULL;
}

/* operands.c. `akg_describe` may fail with no error set. Call `akg_forget` either way. */
bool akg_describe(akg_call *call, PyObject *const *objects, Py_ssize_t count);
bool akg_append_arrays(akg_call *call, PyObject *arrays);
void akg_truncate(akg_call *call, Py_ssize_t count);
void akg_forget(akg_call *call);
bool akg_is_dense(const akg_operand *array, bool is_reversed);
/* Says whether writing `out` might change an element before it is read. */
bool akg_overlaps(const akg_call *call, bool in_place);

/* keys.c. Each returns NULL, with no error set, if the call has no such key.
 * `ir/plan/families.py` says what a family is. */
PyObject *akg_exact_key(PyObject *options, const akg_call *call, int device);
PyObject *akg_family_key(PyObject *options, const akg_call *call, int device, akg_geometry *geometry);

/* pool.c. An array of so many bytes, which may be those of an earlier one. */
PyObject *akg_new_array(PyObject *dtype, int64_t bytes, int rank, const npy_intp *shape, const npy_intp *strides);
/* Returns NULL for a block that is not the pool's to give. Neither needs the GIL. */
void *akg_pool_take(int64_t bytes);
void akg_pool_give_back(void *data);

/* tensors.c. Each fails, perhaps with an error set, if Python must take the call. */
bool akg_is_tensor(PyObject *object);
bool akg_describe_tensor(akg_call *call, akg_operand *operand);
/* Adds to a fused function's options all that torch's rules depend on. */
PyObject *akg_with_settings(PyObject *options, PyObject *const *objects, Py_ssize_t count);
/* Finds the current stream, and keeps the tensors' memory from reuse until that has passed the call. */
bool akg_open_queue(const akg_call *call, akg_queue *queue, int *is_eager);
/* These take a request of `launcher.h`. Scratch memory lasts until `akg_free_scratch`. */
PyObject *akg_new_tensor(const akg_call *call, PyObject *dtype, const int64_t *request, int64_t rank, int64_t *address);
void *akg_new_scratch(const akg_call *call, int64_t bytes, int64_t *address);
void akg_free_scratch(void *scratch);
/* Tells autograd of `out`, and warns if a result of floats has lost a gradient. */
bool akg_tell_autograd(const akg_call *call, bool is_inexact);

/* DLPack's DLManagedTensorVersioned. Every major version keeps the deleter in place. */
typedef struct dl_managed {
  uint32_t version[2];
  PyObject *owner;
  void (*deleter)(struct dl_managed *);
  uint64_t flags;
  dl_tensor tensor;
  int64_t axes[];
} dl_managed;

/* capsule.c. Drops a reference to an object, on any thread; and calls the deleter of any tensor. */
void akg_release_owner(void *owner);
void akg_end_loan(void *loan, int is_versioned);

/* Turns a failure into None, unless it is an interrupt. */
PyObject *akg_or_none(PyObject *result);

typedef PyObject *akg_py_function(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
akg_py_function akg_py_know_tensors, akg_py_view_tensor, akg_py_as_tensor, akg_py_with_settings, akg_py_fetch;
akg_py_function akg_py_dispatcher, akg_py_run, akg_py_queue, akg_py_key, akg_py_overlaps, akg_py_lend;
akg_py_function akg_py_take, akg_py_xla_handlers, akg_py_empty, akg_py_release_pool;

#endif
