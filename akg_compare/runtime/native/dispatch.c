/* Finds the plan for a call's operands and has the launcher run it, in about the time that NumPy
 * takes to start. Plans are made in `frontend/dispatch/runner.py`; anything unusual goes back there. */
#include "dispatch.h"

#include "launcher.h"

enum { INPUTS_ON_STACK = 32, FAILED = 2, DOES_NOT_FIT = 3 };
/* The fields of a plan. */
enum { COMMANDS, DTYPES, RESULTS, IS_TUPLE, IS_LONG, CARVES, IN_PLACE, CAPTURED, FAMILY };
/* What a dispatcher is bound to. */
enum { TABLE, ON_MISS, HAS_FAMILIES, FOLLOWS_LIBRARIES };

typedef struct {
  akg_caller caller;
  /* Each array's dtype and room for the arrays, or else the Python function that allocates. */
  PyObject *maker, **arrays;
  const akg_call *call;
  PyThreadState *released;
} python_caller;

/* A plan may end after IS_LONG. */
static PyObject *field_of(PyObject *plan, int field) {
  return field < PyTuple_Size(plan) ? PyTuple_GetItem(plan, field) : Py_None;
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

static PyObject *new_array(PyObject *dtype, const int64_t *request, int64_t rank, int64_t *address) {
  const npy_intp *shape = (const npy_intp *)request + 2;
  PyObject *array = akg_new_array(dtype, request[0], (int)rank, shape, shape + rank);
  if (array) *address = (intptr_t)PyArray_DATA((PyArrayObject *)array);
  return array;
}

static int make_array(akg_caller *caller, const int64_t *request, int64_t rank, int64_t *address) {
  bool was_released = ((python_caller *)caller)->released;
  python_caller *self = with_gil(caller);
  PyObject *dtype = PyTuple_GetItem(self->maker, request[1]);
  void *made = request[1] < caller->results ? akg_new_tensor(self->call, dtype, request, rank, address)
               : caller->queue              ? akg_new_scratch(self->call, request[0], address)
                                            : new_array(dtype, request, rank, address);
  if (!(self->arrays[request[1]] = made)) return FAILED;
  /* An export launches its kernels without calling `before_launch` again. */
  if (was_released) release_gil(caller);
  return 0;
}

static int allocate_in_python(akg_caller *caller, const int64_t *request, int64_t rank, int64_t *address) {
  PyObject *maker = with_gil(caller)->maker;
  PyObject *made = PyObject_CallFunction(maker, "y#", request + 1, (Py_ssize_t)(8 + 16 * rank));
  if (made) *address = PyLong_AsLongLong(made);
  Py_XDECREF(made);
  return PyErr_Occurred() ? FAILED : 0;
}

/* Returns false for an integer past int64, and keeps its low bits. */
static bool read_scalar(PyObject *scalar, akg_number *input) {
  int overflow = 0;
  if (PyFloat_CheckExact(scalar)) *input = akg_own_bits(PyFloat_AsDouble(scalar));
  else *input = PyLong_Check(scalar) ? PyLong_AsLongLongAndOverflow(scalar, &overflow) : 0;
  if (overflow) *input = PyLong_AsUnsignedLongLongMask(scalar);
  return !overflow;
}

/* The list's inputs are a GPU's device and stream, the operands, the `geometry` of a family, and
 * `scalars`. Returns the launcher's status, or -1 if Python must work out the scalars. */
static int launch(PyObject *plan, python_caller *self, const akg_geometry *geometry, PyObject *scalars) {
  const akg_queue *queue = self->caller.queue;
  Py_ssize_t sizes = geometry ? geometry->count : 0, given = scalars ? PyList_Size(scalars) : 0;
  Py_ssize_t count = 2 + self->call->count + sizes + given;
  akg_number few[INPUTS_ON_STACK], *inputs = count > INPUTS_ON_STACK ? malloc(count * sizeof *few) : few, *end = inputs;
  if (!inputs) return FAILED;
  int status = 0;
  if (queue) *end++ = queue->device, *end++ = queue->stream;
  for (const akg_operand *each = self->call->operands; each < self->call->operands + self->call->count; each++, end++)
    if (each->is_array) *end = (intptr_t)each->data;
    else if (!read_scalar(each->object, end) && !scalars) status = -1;
  for (Py_ssize_t index = 0; index < sizes; index++) *end++ = geometry->numbers[index];
  for (Py_ssize_t index = 0; index < given; index++) read_scalar(PyList_GetItem(scalars, index), end++);
  self->caller.inputs = inputs, self->caller.has_scalars = scalars != NULL;
  self->caller.before_launch = PyTuple_GetItem(plan, IS_LONG) == Py_True ? release_gil : NULL;
  if (queue) self->caller.carves = field_of(plan, CARVES) == Py_True;
  if (queue || self->call->tensor) self->caller.results = PyLong_AsSsize_t(PyTuple_GetItem(plan, RESULTS));
  if (!status) status = akg_launch((int64_t *)PyBytes_AsString(PyTuple_GetItem(plan, COMMANDS)), &self->caller);
  with_gil(&self->caller);
  if (inputs != few) free(inputs);
  return status;
}

static PyObject *wrap_result(const akg_call *call, PyObject *array) {
  return call->tensor ? Py_NewRef(array) : PyArray_Return((PyArrayObject *)Py_NewRef(array));
}

static PyObject *results_of(PyObject *plan, const akg_call *call, PyObject **arrays) {
  PyObject *result, *out = call->operands->object;
  Py_ssize_t count = 1;
  if (PyTuple_GetItem(plan, IS_TUPLE) != Py_True) {
    result = out == Py_None ? wrap_result(call, arrays[0]) : Py_NewRef(out);
  } else {
    result = PyTuple_New(count = PyLong_AsSsize_t(PyTuple_GetItem(plan, RESULTS)));
    for (Py_ssize_t index = 0; result && index < count; index++) {
      PyObject *item = wrap_result(call, arrays[index]);
      if (!item || PyTuple_SetItem(result, index, item)) Py_CLEAR(result);
    }
  }
  bool is_inexact = false;
  while (call->tensor && count--) {
    int type = ((PyArray_Descr *)PyTuple_GetItem(PyTuple_GetItem(plan, DTYPES), count))->type_num;
    is_inexact |= !PyTypeNum_ISBOOL(type) && !PyTypeNum_ISINTEGER(type);
  }
  if (result && call->tensor && !akg_tell_autograd(call, is_inexact)) Py_CLEAR(result);
  return result;
}

/* Returns the launcher's status. With 0, the kernels have run, and `result` is NULL only on an error. */
static int run_plan(PyObject *plan, const akg_call *call, const akg_geometry *geometry, PyObject *scalars,
                     PyObject **result) {
  PyObject *dtypes = PyTuple_GetItem(plan, DTYPES);
  Py_ssize_t made = PyTuple_Size(dtypes);
  PyObject *arrays[made + 1];
  for (Py_ssize_t index = 0; index < made; index++) arrays[index] = NULL;
  akg_queue queue;
  python_caller self = {{.allocate = make_array, .queue = call->device == HOST ? NULL : &queue, .memory = &akg_pool}, dtypes, arrays, call};
  if (self.caller.queue && !akg_open_queue(call, &queue, &self.caller.is_eager)) return FAILED;
  int status = launch(plan, &self, geometry, scalars);
  if (!status) *result = results_of(plan, call, arrays);
  while (made--)
    if (self.caller.queue && made >= self.caller.results) akg_free_scratch(arrays[made]);
    else Py_XDECREF(arrays[made]);
  return status;
}

/* Adds the arrays that a plan captures. The call must then be of the family that it was made for. */
static bool add_captured(PyObject *plan, akg_call *call, akg_geometry *geometry) {
  PyObject *captured = PyTuple_GetItem(plan, CAPTURED);
  if (captured == Py_None) return true;
  if (!akg_append_arrays(call, captured)) return false;
  if (!geometry) return true;
  PyObject *family = akg_family_key(Py_None, call, HOST, geometry);
  bool fits = family && PyObject_RichCompareBool(family, PyTuple_GetItem(plan, FAMILY), Py_EQ) == 1;
  Py_XDECREF(family);
  return fits;
}

/* Tries the plan of the call's family, if it may have one, and then that of its exact sizes. */
static int find_and_run(PyObject *bound, PyObject *options, akg_call *call, PyObject **result) {
  akg_geometry room;
  Py_ssize_t count = call->count;
  int status = DOES_NOT_FIT, is_family = PyTuple_GetItem(bound, HAS_FAMILIES) == Py_True;
  for (; is_family >= 0 && status == DOES_NOT_FIT && !PyErr_Occurred(); is_family--) {
    akg_geometry *geometry = is_family ? &room : NULL;
    PyObject *key = geometry ? akg_family_key(options, call, call->device, geometry) : akg_exact_key(options, call, call->device);
    PyObject *plan = key ? Py_XNewRef(PyDict_GetItemWithError(PyTuple_GetItem(bound, TABLE), key)) : NULL;
    Py_XDECREF(key);
    if (!plan) continue;
    bool is_safe = !call->operands->is_array || !akg_overlaps(call, PyTuple_GetItem(plan, IN_PLACE) == Py_True);
    if (is_safe && add_captured(plan, call, geometry)) status = run_plan(plan, call, geometry, NULL, result);
    akg_truncate(call, count);
    Py_DECREF(plan);
  }
  return status;
}

/* call(options, out, *operands) */
static PyObject *call(PyObject *bound, PyObject *const *args, Py_ssize_t nargs) {
  PyObject *options = args[0], *const *operands = args + 1, *result = NULL;
  Py_ssize_t count = nargs - 1;
  akg_call described;
  int status = DOES_NOT_FIT;
  if (akg_describe(&described, operands, count)) {
    bool has_settings = described.tensor && PyTuple_GetItem(bound, FOLLOWS_LIBRARIES) == Py_True;
    PyObject *all = has_settings ? akg_with_settings(options, operands, count) : Py_NewRef(options);
    if (all) status = find_and_run(bound, all, &described, &result);
    Py_XDECREF(all);
  }
  akg_forget(&described);
  /* Even with an error, such as a warning that was made one: a second run could write `out` twice. */
  if (!status) return result;

  /* Python takes the same steps again, and can say what went wrong. */
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  PyObject *rest = PyTuple_New(count - 1);
  if (!rest) return NULL;
  for (Py_ssize_t index = 1; index < count; index++)
    PyTuple_SetItem(rest, index - 1, Py_NewRef(operands[index]));
  result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, ON_MISS), options, operands[0], rest, NULL);
  Py_DECREF(rest);
  return result;
}

/* call(options, out, operands), which spares Python the unpacking of a tuple */
static PyObject *call_packed(PyObject *bound, PyObject *const *args, Py_ssize_t nargs) {
  Py_ssize_t count = PyTuple_Size(args[2]);
  if (count > KEY_LENGTH) return PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, ON_MISS), args[0], args[1], args[2], NULL);
  PyObject *unpacked[count + 2];
  for (Py_ssize_t index = 0; index < count + 2; index++)
    unpacked[index] = index < 2 ? args[index] : PyTuple_GetItem(args[2], index - 2);
  return call(bound, unpacked, count + 2);
}

/* dispatcher((table, on_miss, has_families, follows_libraries), is_packed) */
PyObject *akg_py_dispatcher(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  static PyMethodDef forms[] = {{"call", (void *)call, METH_FASTCALL}, {"call", (void *)call_packed, METH_FASTCALL}};
  return PyCFunction_New(forms + (args[1] == Py_True), args[0]);
}

/* run(plan, is_family, scalars, out, *operands) */
PyObject *akg_py_run(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_call call;
  akg_geometry room, *geometry = args[1] == Py_True ? &room : NULL;
  PyObject *result = NULL, *key = NULL;
  int status = DOES_NOT_FIT;
  if (akg_describe(&call, args + 3, nargs - 3) && (!geometry || (key = akg_family_key(Py_None, &call, HOST, geometry))))
    status = run_plan(args[0], &call, geometry, args[2], &result);
  Py_XDECREF(key);
  akg_forget(&call);
  return !status || PyErr_Occurred() ? result : PyLong_FromLong(status);
}

/* queue(plan, allocate, scalars, device, stream, *inputs) */
PyObject *akg_py_queue(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_call call;
  akg_queue queue = {PyLong_AsLongLong(args[3]), PyLong_AsLongLong(args[4])};
  python_caller self = {{.queue = &queue, .allocate = allocate_in_python}, args[1], NULL, &call};
  int status = akg_describe(&call, args + 5, nargs - 5) ? launch(args[0], &self, NULL, args[2]) : FAILED;
  akg_forget(&call);
  return PyErr_Occurred() ? NULL : PyLong_FromLong(status);
}

PyObject *akg_or_none(PyObject *result) {
  if (result || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return result;
  PyErr_Clear();
  Py_RETURN_NONE;
}

/* key(is_family, options, out, *operands) */
PyObject *akg_py_key(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_call call;
  akg_geometry geometry;
  PyObject *key = !akg_describe(&call, args + 2, nargs - 2) ? NULL
                  : args[0] == Py_True                      ? akg_family_key(args[1], &call, call.device, &geometry)
                                                            : akg_exact_key(args[1], &call, call.device);
  akg_forget(&call);
  return akg_or_none(key);
}

/* overlaps(in_place, out, *operands) */
PyObject *akg_py_overlaps(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_call call;
  bool overlaps = !akg_describe(&call, args + 1, nargs - 1) || akg_overlaps(&call, args[0] == Py_True);
  akg_forget(&call);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(overlaps);
}
