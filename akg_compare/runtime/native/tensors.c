/* Views torch's CPU tensors as arrays, and gives arrays back as tensors, through the C functions of
 * DLPack. Whatever is in doubt is left to `interop/torch_tensors.py`. */
#include <stdlib.h>

#include "dispatch.h"

enum { CPU = 1, FLOAT = 2, COMPLEX = 5, BOOL = 6 };

typedef struct {
  char *data;
  int32_t device_type, device, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
  uint32_t version[2];
  PyObject *owner;
  void (*deleter)(struct dl_managed *);
  uint64_t flags;
  dl_tensor tensor;
  int64_t axes[];
} dl_managed;

typedef struct {
  uint32_t version[2];
  void *older, *allocate, *export_managed;
  int (*import_managed)(dl_managed *, void **);
  int (*describe)(void *, dl_tensor *);
} dl_exchange;

/* What `know_tensors` is given. */
enum { TENSOR, PARAMETER, CAPSULE, MODE_TESTS, DTYPES, ON_INEXACT };
static PyObject *known, *is_neg, *is_conj, *untyped_storage, *data_ptr, *nbytes;
static const dl_exchange *exchange;

static bool is_tensor(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  return type == PyTuple_GetItem(known, TENSOR) || type == PyTuple_GetItem(known, PARAMETER);
}

/* Takes a call's result, an int or a bool. Returns -1 if the call failed. */
static int64_t number_of(PyObject *result) {
  int64_t number = result ? PyLong_AsLongLong(result) : -1;
  Py_XDECREF(result);
  return number;
}

static int64_t ask(PyObject *object, PyObject *method) {
  return number_of(PyObject_CallMethodObjArgs(object, method, NULL));
}

/* A tensor keeps its shape when its storage is freed or shrunk. */
static bool is_stored(PyObject *tensor, int64_t first, int64_t end) {
  PyObject *storage = PyObject_CallMethodObjArgs(tensor, untyped_storage, NULL);
  int64_t start = storage ? ask(storage, data_ptr) : -1;
  bool holds = start > 0 && start <= first && end <= start + ask(storage, nbytes);
  Py_XDECREF(storage);
  return holds;
}

/* The array does not hold the tensor, so it must not outlive the call. */
static PyObject *viewed(PyObject *tensor) {
  dl_tensor found;
  if (exchange->describe(tensor, &found) || found.device_type != CPU || found.lanes != 1) return NULL;
  if (found.rank > NPY_MAXDIMS || (found.rank && !found.strides)) return NULL;
  npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS], reach = found.bits / 8;
  for (int axis = 0; axis < found.rank; axis++) {
    if (!(shape[axis] = found.shape[axis])) return NULL;
    strides[axis] = found.strides[axis] * (found.bits / 8), reach += (shape[axis] - 1) * strides[axis];
  }
  char *data = found.data + found.byte_offset;
  if (ask(tensor, is_neg) || (found.code == COMPLEX && ask(tensor, is_conj))) return NULL;
  if (!is_stored(tensor, (intptr_t)data, (intptr_t)data + reach)) return NULL;
  PyObject *key = PyLong_FromLong(found.code << 8 | found.bits);
  PyObject *dtype = key ? Py_XNewRef(PyDict_GetItem(PyTuple_GetItem(known, DTYPES), key)) : NULL;
  Py_XDECREF(key);
  if (!dtype) return NULL;
  return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)dtype, found.rank, shape, strides, data, 0, NULL);
}

bool akg_view_tensors(PyObject *const *operands, Py_ssize_t count, PyObject **taken) {
  bool has_tensors = false;
  if (!exchange || operands[0] != Py_None) return false;
  for (Py_ssize_t index = 1; index < count; index++) has_tensors |= is_tensor(operands[index]);
  if (!has_tensors) return false;
  PyObject *tests = PyTuple_GetItem(known, MODE_TESTS);
  for (Py_ssize_t index = 0; index < PyTuple_Size(tests); index++)
    if (number_of(PyObject_CallNoArgs(PyTuple_GetItem(tests, index)))) return false;
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *operand = operands[index];
    if ((taken[index] = is_tensor(operand) ? viewed(operand) : Py_NewRef(operand))) continue;
    while (index--) Py_DECREF(taken[index]);
    return false;
  }
  return true;
}

static void let_go(dl_managed *loan) {
  if (Py_IsInitialized()) {
    PyGILState_STATE lock = PyGILState_Ensure();
    Py_DECREF(loan->owner);
    PyGILState_Release(lock);
  }
  free(loan);
}

static PyObject *as_tensor(PyObject *result, bool *is_inexact) {
  PyArrayObject *array = as_array(result) ? as_array(Py_NewRef(result)) : (PyArrayObject *)PyArray_FromScalar(result, NULL);
  if (!array) return NULL;
  PyObject *key = PyDict_GetItem(PyTuple_GetItem(known, DTYPES), (PyObject *)PyArray_DESCR(array)->typeobj);
  int rank = PyArray_NDIM(array);
  dl_managed *loan = key ? malloc(sizeof *loan + 2 * rank * sizeof(int64_t)) : NULL;
  if (!loan) {
    Py_DECREF(array);
    return NULL;
  }
  long type = PyLong_AsLong(key), code = type >> 8;
  *is_inexact |= code >= FLOAT && code != BOOL;
  dl_tensor tensor = {PyArray_DATA(array), CPU, 0, rank, code, type & 255, 1, loan->axes, loan->axes + rank};
  *loan = (dl_managed){{1, 0}, (PyObject *)array, let_go, 0, tensor};
  for (int axis = 0; axis < rank; axis++) {
    tensor.shape[axis] = PyArray_DIM(array, axis);
    tensor.strides[axis] = PyArray_STRIDE(array, axis) / PyArray_ITEMSIZE(array);
  }
  void *made;
  return exchange->import_managed(loan, &made) ? NULL : made;
}

PyObject *akg_give_tensors(PyObject *result, PyObject *const *operands, Py_ssize_t count) {
  bool is_inexact = false, is_tuple = PyTuple_Check(result);
  PyObject *given = is_tuple ? PyTuple_New(PyTuple_Size(result)) : as_tensor(result, &is_inexact);
  for (Py_ssize_t index = 0; is_tuple && given && index < PyTuple_Size(result); index++) {
    PyObject *item = as_tensor(PyTuple_GetItem(result, index), &is_inexact);
    if (!item || PyTuple_SetItem(given, index, item)) Py_CLEAR(given);
  }
  for (Py_ssize_t index = 1; is_inexact && given && index < count; index++) {
    if (!is_tensor(operands[index])) continue;
    PyObject *noted = PyObject_CallFunctionObjArgs(PyTuple_GetItem(known, ON_INEXACT), operands[index], NULL);
    if (!noted) Py_CLEAR(given);
    Py_XDECREF(noted);
  }
  return given;
}

/* know_tensors((Tensor, Parameter, capsule, mode_tests, dtypes, on_inexact)) */
PyObject *akg_py_know_tensors(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  const dl_exchange *found = PyCapsule_GetPointer(PyTuple_GetItem(args[0], CAPSULE), "dlpack_exchange_api");
  if (!found) return NULL;
  PyObject **names[] = {&is_neg, &is_conj, &untyped_storage, &data_ptr, &nbytes};
  const char *texts[] = {"is_neg", "is_conj", "untyped_storage", "data_ptr", "nbytes"};
  for (size_t index = 0; index < sizeof names / sizeof *names; index++)
    if (!(*names[index] = PyUnicode_InternFromString(texts[index]))) return NULL;
  known = Py_NewRef(args[0]);
  exchange = found->version[0] == 1 && found->describe ? found : NULL;
  Py_RETURN_NONE;
}
