/* Lends memory through DLPack. Its deleter may run on any thread, so it cannot be Python's. */
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

enum { TENSOR_BYTES = 48 };

typedef struct managed {
  char tensor[TENSOR_BYTES];
  PyObject *owner;
  void (*deleter)(struct managed *);
} managed;

static void give_back(managed *loan) {
  if (Py_IsInitialized()) {
    PyGILState_STATE lock = PyGILState_Ensure();
    Py_DECREF(loan->owner);
    PyGILState_Release(lock);
  }
  free(loan);
}

/* A consumer renames the capsule when it takes over the loan. */
static void drop_if_unused(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) give_back(PyCapsule_GetPointer(capsule, "dltensor"));
}

/* lend(tensor, owner) */
PyObject *akg_py_lend(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  managed *loan = malloc(sizeof *loan);
  if (!loan) return PyErr_NoMemory();
  memcpy(loan->tensor, PyBytes_AsString(args[0]), TENSOR_BYTES);
  loan->owner = Py_NewRef(args[1]), loan->deleter = give_back;
  PyObject *capsule = PyCapsule_New(loan, "dltensor", drop_if_unused);
  if (!capsule) give_back(loan);
  return capsule;
}
