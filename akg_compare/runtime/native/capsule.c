/* Lends and takes memory through DLPack. A deleter may run on any thread, so it is not Python's. */
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

#define PLAIN "dltensor"
#define VERSIONED "dltensor_versioned"
#define TAKEN "akg_compare.taken"

/* DLManagedTensor, from before DLPack had versions. */
typedef struct plain {
  dl_tensor tensor;
  PyObject *owner;
  void (*deleter)(struct plain *);
} plain;

void akg_release_owner(void *owner) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE lock = PyGILState_Ensure();
  Py_DECREF((PyObject *)owner);
  PyGILState_Release(lock);
}

static void release(void *loan, PyObject *owner) { akg_release_owner(owner), free(loan); }

static void release_plain(plain *loan) { release(loan, loan->owner); }
static void release_versioned(dl_managed *loan) { release(loan, loan->owner); }

/* A deleter may be null, and may run Python code while an exception is on its way. */
void akg_end_loan(void *loan, int is_versioned) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (is_versioned && ((dl_managed *)loan)->deleter) ((dl_managed *)loan)->deleter(loan);
  if (!is_versioned && ((plain *)loan)->deleter) ((plain *)loan)->deleter(loan);
  PyErr_Restore(type, value, traceback);
}

/* A consumer renames the capsule when it takes over the loan. */
static void end_if_unused(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, PLAIN)) akg_end_loan(PyCapsule_GetPointer(capsule, PLAIN), 0);
  if (PyCapsule_IsValid(capsule, VERSIONED)) akg_end_loan(PyCapsule_GetPointer(capsule, VERSIONED), 1);
}

static void end_taken(PyObject *holder) {
  akg_end_loan(PyCapsule_GetPointer(holder, TAKEN), PyCapsule_GetContext(holder) != NULL);
}

/* lend(tensor, owner, version or None, flags) */
PyObject *akg_py_lend(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  int is_versioned = args[2] != Py_None;
  unsigned major = 0, minor = 0;
  if (is_versioned && !PyArg_ParseTuple(args[2], "II", &major, &minor)) return NULL;
  void *loan = malloc(sizeof(dl_managed));
  if (!loan) return PyErr_NoMemory();
  dl_tensor described;
  memcpy(&described, PyBytes_AsString(args[0]), sizeof described);
  PyObject *owner = Py_NewRef(args[1]);
  uint64_t flags = PyLong_AsUnsignedLongLongMask(args[3]);
  if (is_versioned) *(dl_managed *)loan = (dl_managed){{major, minor}, owner, release_versioned, flags, described};
  else *(plain *)loan = (plain){described, owner, release_plain};
  PyObject *capsule = PyCapsule_New(loan, is_versioned ? VERSIONED : PLAIN, end_if_unused);
  if (!capsule) release(loan, owner);
  return capsule;
}

/* take(capsule) */
PyObject *akg_py_take(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  int is_versioned = PyCapsule_IsValid(args[0], VERSIONED);
  if (!is_versioned && !PyCapsule_IsValid(args[0], PLAIN)) Py_RETURN_NONE;
  void *loan = PyCapsule_GetPointer(args[0], is_versioned ? VERSIONED : PLAIN);
  PyObject *holder = PyCapsule_New(loan, TAKEN, end_taken);
  if (!holder) return NULL;
  PyCapsule_SetContext(holder, is_versioned ? loan : NULL);
  PyCapsule_SetName(args[0], is_versioned ? "used_" VERSIONED : "used_" PLAIN);
  return Py_BuildValue("NNN", holder, PyLong_FromVoidPtr(loan), PyBool_FromLong(is_versioned));
}
