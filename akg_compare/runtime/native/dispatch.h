#ifndef AKG_DISPATCH_H
#define AKG_DISPATCH_H

#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL akg_numpy_api
#ifndef AKG_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

PyObject *akg_py_call(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *akg_py_run(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *akg_py_key(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *akg_py_is_flat(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *akg_py_overlaps(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *akg_py_lend(PyObject *module, PyObject *const *args, Py_ssize_t nargs);

#endif
