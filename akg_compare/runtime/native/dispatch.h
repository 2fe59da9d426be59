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

/* A call with a longer key is looked up in Python each time. */
enum { KEY_LENGTH = 512, GEOMETRY_LENGTH = 256 };

/* The size and the stride of each axis of each array, in turn. */
typedef struct {
  int count;
  int64_t numbers[GEOMETRY_LENGTH];
} akg_geometry;

static inline PyArrayObject *as_array(PyObject *object) {
  return PyArray_CheckExact(object) ? (PyArrayObject *)object : NULL;
}

/* `operands[0]` is `out`. Each returns NULL, with no error set, if the call has no such key.
 * `plan/families.py` says what a family is. */
PyObject *akg_exact_key(PyObject *options, PyObject *const *operands, Py_ssize_t count);
PyObject *akg_family_key(PyObject *options, PyObject *const *operands, Py_ssize_t count, akg_geometry *geometry);

/* Fills `taken` with the operands, each torch tensor as an array. Returns false, perhaps with an
 * error set, if there are none or Python must look at them. */
bool akg_view_tensors(PyObject *const *operands, Py_ssize_t count, PyObject **taken);
/* Returns the result of those arrays as tensors, or NULL. */
PyObject *akg_give_tensors(PyObject *result, PyObject *const *operands, Py_ssize_t count);

typedef PyObject *akg_py_function(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
akg_py_function akg_py_know_tensors, akg_py_view_tensor;
akg_py_function akg_py_dispatcher, akg_py_run, akg_py_queue, akg_py_key, akg_py_overlaps, akg_py_lend;
akg_py_function akg_py_take;

#endif
