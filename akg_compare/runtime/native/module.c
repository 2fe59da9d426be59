/* The extension module `_native`. `_native.pyi` describes its functions. */
#define AKG_IMPORTS_NUMPY
#include "dispatch.h"
#include "launcher.h"

static PyObject *set_threads(PyObject *module, PyObject *args) {
  int threads;
  return PyArg_ParseTuple(args, "i", &threads) ? PyLong_FromLong(akg_set_threads(threads)) : NULL;
}

static PyObject *limit_threads(PyObject *module, PyObject *args) {
  int threads;
  return PyArg_ParseTuple(args, "i", &threads) ? PyLong_FromLong(akg_limit_threads(threads)) : NULL;
}

static PyObject *cpu_has(PyObject *module, PyObject *args) {
  const char *feature;
  return PyArg_ParseTuple(args, "s", &feature) ? PyLong_FromLong(akg_cpu_has(feature)) : NULL;
}

static PyObject *runner_address(PyObject *module, PyObject *unused) {
  return PyLong_FromVoidPtr((void *)akg_run);
}

static PyObject *launcher_address(PyObject *module, PyObject *unused) {
  return PyLong_FromVoidPtr((void *)akg_launch_on_gpu);
}

static PyObject *pool_address(PyObject *module, PyObject *unused) {
  return PyLong_FromVoidPtr((void *)&akg_pool);
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))akg_py_##name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    FAST(dispatcher),
    FAST(know_tensors),
    FAST(view_tensor),
    FAST(as_tensor),
    FAST(with_settings),
    FAST(fetch),
    FAST(run),
    FAST(key),
    FAST(queue),
    FAST(overlaps),
    FAST(lend),
    FAST(take),
    FAST(xla_handlers),
    FAST(empty),
    FAST(release_pool),
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"limit_threads", limit_threads, METH_VARARGS, NULL},
    {"cpu_has", cpu_has, METH_VARARGS, NULL},
    {"runner_address", runner_address, METH_NOARGS, NULL},
    {"launcher_address", launcher_address, METH_NOARGS, NULL},
    {"pool_address", pool_address, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
  import_array();
  return PyModule_Create(&definition);
}
