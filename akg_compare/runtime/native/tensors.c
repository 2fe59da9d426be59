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

/* What `know_tensors` is given. Methods come unbound, which spares each call their lookup. */
enum { TENSOR, PARAMETER, CAPSULE, DTYPES, ON_INEXACT, ON_WRITTEN, REQUIRES_GRAD };
enum { IS_NEG = REQUIRES_GRAD + 1, IS_CONJ, STORAGE, DATA_PTR, NBYTES, MODE_TESTS, KNOWN = MODE_TESTS + 3 };
static PyObject *known[KNOWN];
static const dl_exchange *exchange;

static bool is_tensor(PyObject *object) {
  return (PyObject *)Py_TYPE(object) == known[TENSOR] || (PyObject *)Py_TYPE(object) == known[PARAMETER];
}

static PyObject *apply(int function, PyObject *object) {
  return PyObject_CallFunctionObjArgs(known[function], object, NULL);
}

/* Takes a call's result, an int or a bool. Returns -1 if the call failed. */
static int64_t number_of(PyObject *result) {
  int64_t number = result ? PyLong_AsLongLong(result) : -1;
  Py_XDECREF(result);
  return number;
}

static int64_t ask(PyObject *object, int method) { return number_of(apply(method, object)); }

/* A tensor keeps its shape when its storage is freed or shrunk. */
static bool is_stored(PyObject *tensor, int64_t first, int64_t end) {
  PyObject *storage = apply(STORAGE, tensor);
  int64_t start = storage ? ask(storage, DATA_PTR) : -1;
  bool holds = start > 0 && start <= first && end <= start + ask(storage, NBYTES);
  Py_XDECREF(storage);
  return holds;
}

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
  if (ask(tensor, IS_NEG) || (found.code == COMPLEX && ask(tensor, IS_CONJ))) return NULL;
  if (!is_stored(tensor, (intptr_t)data, (intptr_t)data + reach)) return NULL;
  PyObject *key = PyLong_FromLong(found.code << 8 | found.bits);
  PyObject *dtype = key ? Py_XNewRef(PyDict_GetItem(known[DTYPES], key)) : NULL;
  Py_XDECREF(key);
  if (!dtype) return NULL;
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)dtype, found.rank, shape, strides, data,
                                         NPY_ARRAY_WRITEABLE, NULL);
  if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(tensor))) Py_CLEAR(array);
  return array;
}

bool akg_view_tensors(PyObject *const *operands, Py_ssize_t count, PyObject **taken) {
  bool has_tensors = false;
  for (Py_ssize_t index = 0; exchange && index < count; index++) has_tensors |= is_tensor(operands[index]);
  if (!has_tensors) return false;
  PyObject *out = operands[0];
  if (out != Py_None && (!is_tensor(out) || ask(out, REQUIRES_GRAD))) return false;
  for (int test = MODE_TESTS; test < KNOWN; test++)
    if (number_of(PyObject_CallNoArgs(known[test]))) return false;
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
  PyObject *key = PyDict_GetItem(known[DTYPES], (PyObject *)PyArray_DESCR(array)->typeobj);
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

static bool tell(int callback, PyObject *tensor) {
  PyObject *answer = apply(callback, tensor);
  Py_XDECREF(answer);
  return answer;
}

PyObject *akg_give_tensors(PyObject *result, PyObject *const *operands, Py_ssize_t count) {
  bool is_inexact = false, is_tuple = PyTuple_Check(result);
  PyObject *out = operands[0], *given;
  if (out == Py_None) {
    given = is_tuple ? PyTuple_New(PyTuple_Size(result)) : as_tensor(result, &is_inexact);
  } else {
    is_inexact = !PyArray_ISBOOL(as_array(result)) && !PyArray_ISINTEGER(as_array(result));
    given = tell(ON_WRITTEN, out) ? Py_NewRef(out) : NULL;
  }
  for (Py_ssize_t index = 0; is_tuple && given && index < PyTuple_Size(result); index++) {
    PyObject *item = as_tensor(PyTuple_GetItem(result, index), &is_inexact);
    if (!item || PyTuple_SetItem(given, index, item)) Py_CLEAR(given);
  }
  for (Py_ssize_t index = 1; is_inexact && given && index < count; index++)
    if (is_tensor(operands[index]) && !tell(ON_INEXACT, operands[index])) Py_CLEAR(given);
  return given;
}

/* view_tensor(tensor) */
PyObject *akg_py_view_tensor(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  PyObject *array = exchange && is_tensor(args[0]) ? viewed(args[0]) : NULL;
  if (array || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return array;
  PyErr_Clear();
  Py_RETURN_NONE;
}

/* know_tensors(*known) */
PyObject *akg_py_know_tensors(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  if (nargs != KNOWN) return PyErr_Format(PyExc_TypeError, "know_tensors takes %d arguments", KNOWN);
  const dl_exchange *found = PyCapsule_GetPointer(args[CAPSULE], "dlpack_exchange_api");
  if (!found) return NULL;
  for (int index = 0; index < KNOWN; index++) known[index] = Py_NewRef(args[index]);
  exchange = found->version[0] == 1 && found->describe ? found : NULL;
  Py_RETURN_NONE;
}
