/* Finds the plan for a call's operands and has the launcher run it, in about the time that NumPy
 * takes to start. Plans are made in `dispatch/runner.py`; anything unusual goes back there. */
#include "dispatch.h"

#include "launcher.h"

enum { INPUTS_ON_STACK = 32, FAILED = 2, DOES_NOT_FIT = 3 };
/* The fields of a plan. */
enum { COMMANDS, DTYPES, RESULTS, IS_TUPLE, IS_LONG };

typedef struct {
  akg_caller caller;
  /* On the CPU, each array's dtype and room for the arrays. On a GPU, the function that allocates. */
  PyObject *maker, **arrays;
  PyThreadState *released;
} python_caller;

static void span(PyArrayObject *array, char **first, char **last) {
  *first = PyArray_BYTES(array), *last = *first + PyArray_ITEMSIZE(array);
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
    npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    *(reach < 0 ? first : last) += reach;
  }
}

/* Writing over the very element that was just read is safe; any other overlap is not. */
static bool may_spoil(PyArrayObject *out, PyArrayObject *input) {
  char *out_first, *out_last, *first, *last;
  span(out, &out_first, &out_last), span(input, &first, &last);
  if (out_last <= first || last <= out_first) return false;
  if (PyArray_DATA(out) != PyArray_DATA(input) || PyArray_NDIM(out) != PyArray_NDIM(input) ||
      PyArray_TYPE(out) != PyArray_TYPE(input) || PyArray_ISCOMPLEX(out))
    return true;
  for (int axis = 0; axis < PyArray_NDIM(out); axis++)
    if (PyArray_DIM(out, axis) != PyArray_DIM(input, axis) ||
        PyArray_STRIDE(out, axis) != PyArray_STRIDE(input, axis))
      return true;
  return false;
}

static bool spoils_any(PyObject *const *operands, Py_ssize_t count) {
  PyArrayObject *out = as_array(operands[0]);
  for (Py_ssize_t index = 1; out && index < count; index++)
    if (as_array(operands[index]) && may_spoil(out, as_array(operands[index]))) return true;
  return false;
}

static void release_gil(akg_caller *caller) {
  python_caller *self = (python_caller *)caller;
  if (!self->released) self->released = PyEval_SaveThread();
}

static python_caller *with_gil(akg_caller *caller) {
  python_caller *self = (python_caller *)caller;
  if (self->released) PyEval_RestoreThread(self->released);
  return self->released = NULL, self;
}

static int make_array(akg_caller *caller, const int64_t *request, int64_t rank, int64_t *address) {
  bool was_released = ((python_caller *)caller)->released;
  python_caller *self = with_gil(caller);
  PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyTuple_GetItem(self->maker, request[1]));
  const npy_intp *shape = (const npy_intp *)request + 2;
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, (int)rank, shape, shape + rank, NULL, 0, NULL);
  if (!(self->arrays[request[1]] = array)) return FAILED;
  *address = (intptr_t)PyArray_DATA((PyArrayObject *)array);
  /* An export that asks for an array goes on to its kernels with no word. */
  if (was_released) release_gil(caller);
  return 0;
}

static int ask_python(akg_caller *caller, const int64_t *request, int64_t rank, int64_t *address) {
  PyObject *maker = with_gil(caller)->maker;
  PyObject *made = PyObject_CallFunction(maker, "y#", request + 1, (Py_ssize_t)(8 + 16 * rank));
  if (made) *address = PyLong_AsLongLong(made);
  Py_XDECREF(made);
  return PyErr_Occurred() ? FAILED : 0;
}

/* An array gives its address. Returns false for an integer past int64, and keeps its low bits. */
static bool read_input(PyObject *operand, akg_number *input) {
  int overflow = 0;
  if (as_array(operand)) *input = (intptr_t)PyArray_DATA(as_array(operand));
  else if (PyFloat_CheckExact(operand)) *input = akg_own_bits(PyFloat_AsDouble(operand));
  else *input = PyLong_Check(operand) ? PyLong_AsLongLongAndOverflow(operand, &overflow) : 0;
  if (overflow) *input = PyLong_AsUnsignedLongLongMask(operand);
  return !overflow;
}

/* The list's inputs are `operands`, which start with `out`, the `geometry` of a family, and `scalars`.
 * Returns the launcher's status, or -1 if Python must work out the scalars. */
static int launch(PyObject *plan, python_caller *self, PyObject *const *operands, Py_ssize_t count,
                  const akg_geometry *geometry, PyObject *scalars) {
  Py_ssize_t sizes = geometry ? geometry->count : 0, given = scalars ? PyList_Size(scalars) : 0;
  akg_number few[INPUTS_ON_STACK], *inputs = few;
  if (count + sizes + given > INPUTS_ON_STACK && !(inputs = malloc((count + sizes + given) * sizeof *few)))
    return FAILED;
  int status = 0;
  for (Py_ssize_t index = 0; index < count; index++)
    if (!read_input(operands[index], inputs + index) && !scalars) status = -1;
  for (Py_ssize_t index = 0; index < sizes; index++) inputs[count + index] = geometry->numbers[index];
  for (Py_ssize_t index = 0; index < given; index++)
    read_input(PyList_GetItem(scalars, index), inputs + count + sizes + index);
  self->caller.inputs = inputs, self->caller.has_scalars = scalars != NULL;
  self->caller.before_launch = PyTuple_GetItem(plan, IS_LONG) == Py_True ? release_gil : NULL;
  if (!status) status = akg_launch((int64_t *)PyBytes_AsString(PyTuple_GetItem(plan, COMMANDS)), &self->caller);
  with_gil(&self->caller);
  if (inputs != few) free(inputs);
  return status;
}

static PyObject *hand_over(PyObject *array) { return PyArray_Return((PyArrayObject *)Py_NewRef(array)); }

/* Returns the result, or a status as an int, or NULL with an error set. */
static PyObject *carry_out(PyObject *plan, PyObject *const *operands, Py_ssize_t count,
                           const akg_geometry *geometry, PyObject *scalars) {
  PyObject *dtypes = PyTuple_GetItem(plan, DTYPES), *result = NULL;
  Py_ssize_t made = PyTuple_Size(dtypes);
  PyObject *arrays[made];
  for (Py_ssize_t index = 0; index < made; index++) arrays[index] = NULL;
  python_caller self = {{.allocate = make_array}, dtypes, arrays};
  int status = launch(plan, &self, operands, count, geometry, scalars);
  if (status) {
    result = PyErr_Occurred() ? NULL : PyLong_FromLong(status);
  } else if (PyTuple_GetItem(plan, IS_TUPLE) != Py_True) {
    result = operands[0] == Py_None ? hand_over(arrays[0]) : Py_NewRef(operands[0]);
  } else if ((result = PyTuple_New(PyLong_AsSsize_t(PyTuple_GetItem(plan, RESULTS))))) {
    for (Py_ssize_t index = 0; result && index < PyTuple_Size(result); index++) {
      PyObject *item = hand_over(arrays[index]);
      if (!item || PyTuple_SetItem(result, index, item)) Py_CLEAR(result);
    }
  }
  while (made--) Py_XDECREF(arrays[made]);
  return result;
}

/* Tries the plan of the call's family, if `has_families`, and then that of its very sizes. */
static PyObject *find_and_run(PyObject *table, bool has_families, PyObject *options,
                              PyObject *const *operands, Py_ssize_t count) {
  akg_geometry geometry;
  if (spoils_any(operands, count)) return NULL;
  for (int is_family = has_families; is_family >= 0 && !PyErr_Occurred(); is_family--) {
    PyObject *key = is_family ? akg_family_key(options, operands, count, &geometry) : akg_exact_key(options, operands, count);
    PyObject *plan = key ? Py_XNewRef(PyDict_GetItemWithError(table, key)) : NULL;
    Py_XDECREF(key);
    if (!plan) continue;
    PyObject *result = carry_out(plan, operands, count, is_family ? &geometry : NULL, NULL);
    Py_DECREF(plan);
    if (!result || !PyLong_CheckExact(result) || PyLong_AsLong(result) != DOES_NOT_FIT) return result;
    Py_DECREF(result);
  }
  return NULL;
}

/* A NumPy scalar, such as `x.max()`, is planned as the 0-d array that holds it. */
static PyObject *run_with_numpy_scalars(PyObject *table, bool has_families, PyObject *options,
                                        PyObject *const *operands, Py_ssize_t count) {
  PyObject *taken[KEY_LENGTH], *result = NULL;
  Py_ssize_t made = 0, scalars = 0;
  for (; made < count && made < KEY_LENGTH; made++) {
    bool is_scalar = made && PyArray_IsScalar(operands[made], Number);
    taken[made] = is_scalar ? PyArray_FromScalar(operands[made], NULL) : Py_NewRef(operands[made]);
    if (!taken[made]) break;
    scalars += is_scalar;
  }
  if (scalars && made == count) result = find_and_run(table, has_families, options, taken, count);
  while (made--) Py_DECREF(taken[made]);
  return result;
}

/* Plain torch tensors on the CPU are planned as the arrays that view them. */
static PyObject *run_with_tensors(PyObject *table, bool has_families, PyObject *options,
                                  PyObject *const *operands, Py_ssize_t count, bool *has_run) {
  PyObject *taken[KEY_LENGTH];
  if (count > KEY_LENGTH || !akg_view_tensors(operands, count, taken)) return NULL;
  PyObject *result = find_and_run(table, has_families, options, taken, count);
  if (!result && !PyErr_Occurred()) result = run_with_numpy_scalars(table, has_families, options, taken, count);
  for (Py_ssize_t index = 0; index < count; index++) Py_DECREF(taken[index]);
  if (!result || PyLong_CheckExact(result)) return result;
  *has_run = true;
  PyObject *given = akg_give_tensors(result, operands, count);
  Py_DECREF(result);
  return given;
}

/* call(options, out, *operands), bound to a table, `on_miss`, `has_families` and `takes_tensors` */
static PyObject *call(PyObject *bound, PyObject *const *args, Py_ssize_t nargs) {
  PyObject *table = PyTuple_GetItem(bound, 0), *options = args[0], *const *operands = args + 1;
  Py_ssize_t count = nargs - 1;
  bool has_families = PyTuple_GetItem(bound, 2) == Py_True;
  PyObject *result = find_and_run(table, has_families, options, operands, count);
  if (!result && !PyErr_Occurred() && PyTuple_GetItem(bound, 3) == Py_True) {
    bool has_run = false;
    result = run_with_tensors(table, has_families, options, operands, count, &has_run);
    /* A warning may have been made an error, and a second run could write `out` twice. */
    if (has_run && PyErr_Occurred()) return NULL;
  }
  if (!result && !PyErr_Occurred()) result = run_with_numpy_scalars(table, has_families, options, operands, count);
  if (result && !PyLong_CheckExact(result)) return result;

  /* Python takes the same steps again, and can say what went wrong. */
  Py_XDECREF(result);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  PyObject *rest = PyTuple_New(count - 1);
  if (!rest) return NULL;
  for (Py_ssize_t index = 1; index < count; index++)
    PyTuple_SetItem(rest, index - 1, Py_NewRef(operands[index]));
  result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, 1), options, operands[0], rest, NULL);
  Py_DECREF(rest);
  return result;
}

/* call(options, out, operands), which spares Python the unpacking of a tuple */
static PyObject *call_packed(PyObject *bound, PyObject *const *args, Py_ssize_t nargs) {
  Py_ssize_t count = PyTuple_Size(args[2]);
  if (count > KEY_LENGTH) return PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, 1), args[0], args[1], args[2], NULL);
  PyObject *unpacked[count + 2];
  for (Py_ssize_t index = 0; index < count + 2; index++)
    unpacked[index] = index < 2 ? args[index] : PyTuple_GetItem(args[2], index - 2);
  return call(bound, unpacked, count + 2);
}

/* dispatcher((table, on_miss, has_families, takes_tensors), is_packed) */
PyObject *akg_py_dispatcher(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  static PyMethodDef forms[] = {{"call", (void *)call, METH_FASTCALL}, {"call", (void *)call_packed, METH_FASTCALL}};
  return PyCFunction_New(forms + (args[1] == Py_True), args[0]);
}

/* run(plan, is_family, scalars, out, *operands) */
PyObject *akg_py_run(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_geometry geometry;
  if (args[1] != Py_True) return carry_out(args[0], args + 3, nargs - 3, NULL, args[2]);
  PyObject *key = akg_family_key(Py_None, args + 3, nargs - 3, &geometry);
  if (!key) return PyErr_Occurred() ? NULL : PyLong_FromLong(DOES_NOT_FIT);
  Py_DECREF(key);
  return carry_out(args[0], args + 3, nargs - 3, &geometry, args[2]);
}

/* queue(plan, allocate, scalars, device, stream, out, *operands), with addresses for arrays */
PyObject *akg_py_queue(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_queue queue = {PyLong_AsLongLong(args[3]), PyLong_AsLongLong(args[4])};
  python_caller self = {{.queue = &queue, .allocate = ask_python}, args[1]};
  int status = launch(args[0], &self, args + 3, nargs - 3, NULL, args[2]);
  return PyErr_Occurred() ? NULL : PyLong_FromLong(status);
}

/* key(is_family, options, out, *operands) */
PyObject *akg_py_key(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_geometry geometry;
  PyObject *key = args[0] == Py_True ? akg_family_key(args[1], args + 2, nargs - 2, &geometry)
                                     : akg_exact_key(args[1], args + 2, nargs - 2);
  return key || PyErr_Occurred() ? key : Py_NewRef(Py_None);
}

/* overlaps(out, *operands) */
PyObject *akg_py_overlaps(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  return PyBool_FromLong(spoils_any(args, nargs));
}
