#ifndef AKG_DISPATCH_H
#define AKG_DISPATCH_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL akg_numpy_api
#ifndef AKG_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

typedef PyObject *akg_py_function(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
akg_py_function akg_py_dispatcher, akg_py_run, akg_py_queue, akg_py_key, akg_py_flat_rank, akg_py_overlaps, akg_py_lend;

#endif
