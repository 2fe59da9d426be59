/* Finds the plan for a call's operands and carries it out, in less time than NumPy takes to start.
 *
 * Plans are made in Python (`cpu.py`). Anything unusual is a miss, and goes back there.
 */
#include "dispatch.h"

#include <stdbool.h>
#include <string.h>

#include "runner.h"

/* Past these a call is planned in Python each time. */
enum { KEY_WORDS = 512 };
/* `cpu.py` refuses a plan past these. */
enum { MAX_ARRAYS = 1024, MAX_FRAME = 8192 };

enum { FIXED, POINTER, ELEMENTS, REAL, INTEGER, INSIDE, TRUTH, COMPUTED };
enum { SAME_AS_OPERANDS = -1, NO_FILL = -1, DIVIDED_BY_ZERO = 1 };

typedef struct {
  int64_t operands, arrays, results, is_tuple, faults, steps, is_long;
} plan_header;

typedef struct {
  int64_t kind, source, low, high;
} word_recipe;

static PyArrayObject *as_array(PyObject *object) {
  return PyArray_CheckExact(object) ? (PyArrayObject *)object : NULL;
}

/* Returns an operand whose shape every other array has, if all are contiguous. */
static PyArrayObject *common_flat_shape(PyObject *const *operands, Py_ssize_t count) {
  PyArrayObject *model = NULL;
  for (Py_ssize_t index = 0; index < count; index++) {
    PyArrayObject *array = as_array(operands[index]);
    if (!array || !PyArray_NDIM(array)) continue;
    if (!PyArray_IS_C_CONTIGUOUS(array)) return NULL;
    if (!model) model = array;
    if (PyArray_NDIM(array) != PyArray_NDIM(model)) return NULL;
    for (int axis = 0; axis < PyArray_NDIM(model); axis++)
      if (PyArray_DIM(array, axis) != PyArray_DIM(model, axis)) return NULL;
  }
  return model;
}

static int64_t elements(PyArrayObject *array) {
  int64_t count = 1;
  for (int axis = 0; axis < PyArray_NDIM(array); axis++) count *= PyArray_DIM(array, axis);
  return count;
}

/* `operands[0]` is `out`. With `flat`, one key serves every size of that order of magnitude.
 * Returns NULL, with no error set, if the operands are not all plain arrays and scalars. */
static PyObject *make_key(PyObject *options, PyObject *const *operands, Py_ssize_t count,
                          PyArrayObject *flat) {
  int64_t words[KEY_WORDS], *end = words;
  *end++ = flat ? 64 - __builtin_clzll(2 * (uint64_t)elements(flat) + 1) : 0;
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *operand = operands[index];
    PyArrayObject *array = as_array(operand);
    int rank = array ? PyArray_NDIM(array) : 0;
    if (end + 1 + 2 * rank > words + KEY_WORDS) return NULL;
    if (array) {
      if (!PyArray_ISALIGNED(array) || !PyArray_ISNOTSWAPPED(array)) return NULL;
      if (index == 0 && !PyArray_ISWRITEABLE(array)) return NULL;
      *end++ = PyArray_TYPE(array) << 8 | rank;
      for (int axis = 0; !flat && axis < rank; axis++) {
        *end++ = PyArray_DIM(array, axis);
        *end++ = PyArray_STRIDE(array, axis);
      }
    } else if (index == 0 ? operand == Py_None
                          : PyFloat_CheckExact(operand) || PyLong_CheckExact(operand) ||
                                PyBool_Check(operand)) {
      *end++ = (intptr_t)Py_TYPE(operand);
    } else {
      return NULL;
    }
  }
  PyObject *layout = PyBytes_FromStringAndSize((char *)words, (end - words) * sizeof *words);
  if (!layout || options == Py_None) return layout;
  PyObject *key = PyTuple_Pack(2, layout, options);
  Py_DECREF(layout);
  return key;
}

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

static bool encode(const word_recipe *recipe, PyObject *const *operands, int64_t *word) {
  if (recipe->kind == COMPUTED) return false;
  PyObject *scalar = operands[recipe->source];
  if (recipe->kind == TRUTH) {
    *word = PyObject_IsTrue(scalar);
    return true;
  }
  if (recipe->kind == REAL) {
    double value = PyFloat_AsDouble(scalar);
    memcpy(word, &value, sizeof value);
    return !PyErr_Occurred();
  }
  int overflow;
  int64_t value = PyLong_AsLongLongAndOverflow(scalar, &overflow);
  *word = recipe->kind == INTEGER ? value : 0;
  return !overflow && recipe->low <= value && value <= recipe->high;
}

static PyObject *allocate(const int64_t **code, PyObject *dtype, PyObject *out,
                          PyArrayObject *flat) {
  int64_t rank = *(*code)++, fill = *(*code)++;
  const npy_intp *shape = (const npy_intp *)*code, *strides = NULL;
  if (rank == SAME_AS_OPERANDS) {
    rank = PyArray_NDIM(flat), shape = PyArray_DIMS(flat);
  } else {
    strides = shape + rank, *code += 2 * rank;
  }
  PyObject *array = out != Py_None
                        ? Py_NewRef(out)
                        : PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype),
                                               (int)rank, shape, strides, NULL, 0, NULL);
  if (array && fill != NO_FILL) {
    PyArrayObject *dense = (PyArrayObject *)array;
    memset(PyArray_DATA(dense), (int)fill, elements(dense) * PyArray_ITEMSIZE(dense));
  }
  return array;
}

static PyObject *hand_over(PyObject *array, PyObject *out) {
  return array == out ? Py_NewRef(out) : PyArray_Return((PyArrayObject *)Py_NewRef(array));
}

/* An `any` or an `all` that its first elements decide is over before a worker could wake. */
static bool is_decided_at_a_glance(akg_kernel kernel, int64_t *frame, int64_t parts,
                                   const char *flag) {
  char undecided = *flag;
  akg_run_start(kernel, frame, parts);
  return *flag != undecided;
}

/* Returns the result, a status as an int, or NULL. `given` holds the scalars' words, or is NULL
 * to have them encoded here; NULL with no error set means that Python must encode one. */
static PyObject *carry_out(PyObject *plan, PyObject *const *operands, PyArrayObject *flat,
                           PyObject *given) {
  PyObject *out = *operands++, *dtypes = PyTuple_GetItem(plan, 1), *result = NULL;
  const plan_header *header = (const plan_header *)PyBytes_AsString(PyTuple_GetItem(plan, 0));
  const int64_t *code = (const int64_t *)(header + 1);
  PyObject *arrays[MAX_ARRAYS];
  int64_t frame[MAX_FRAME], made = 0, taken = 0, status = 0;

  for (; made < header->arrays; made++) {
    arrays[made] = allocate(&code, PyTuple_GetItem(dtypes, made), made ? Py_None : out, flat);
    if (!arrays[made]) goto done;
  }
  for (int64_t step = 0; step < header->steps && !status; step++) {
    akg_kernel kernel = (akg_kernel)*code++;
    int64_t tasks = *code++, glance = *code++, flag_word = *code++, words = *code++;
    const word_recipe *recipe = (const word_recipe *)code;
    for (int64_t *word = frame; word < frame + words; word++, recipe++) {
      if (recipe->kind == FIXED) {
        *word = recipe->low;
      } else if (recipe->kind == POINTER) {
        int64_t own = recipe->source - header->operands;
        PyObject *array = own < 0 ? operands[recipe->source] : arrays[own];
        *word = (intptr_t)PyArray_DATA((PyArrayObject *)array);
      } else if (recipe->kind == ELEMENTS) {
        *word = elements(flat);
      } else if (given) {
        *word = PyLong_AsLongLong(PyList_GetItem(given, taken++));
      } else if (!encode(recipe, operands, word)) {
        goto done;
      }
    }
    code = (const int64_t *)recipe;
    PyThreadState *thread = header->is_long ? PyEval_SaveThread() : NULL;
    if (!glance || !is_decided_at_a_glance(kernel, frame, glance, (const char *)frame[flag_word]))
      status = akg_run(kernel, frame, tasks);
    if (thread) PyEval_RestoreThread(thread);
  }
  for (int64_t fault = 0; fault < header->faults && !status; fault++)
    if (*PyArray_BYTES((PyArrayObject *)arrays[*code++ - header->operands]))
      status = DIVIDED_BY_ZERO;

  if (status) {
    result = PyLong_FromLongLong(status);
  } else if (!header->is_tuple) {
    result = hand_over(arrays[0], out);
  } else if ((result = PyTuple_New(header->results))) {
    for (int64_t index = 0; result && index < header->results; index++) {
      PyObject *item = hand_over(arrays[index], out);
      if (!item || PyTuple_SetItem(result, index, item)) Py_CLEAR(result);
    }
  }
done:
  while (made--) Py_DECREF(arrays[made]);
  return result;
}

static PyObject *find(PyObject *table, PyObject *options, PyObject *const *operands,
                      Py_ssize_t count, PyArrayObject *flat) {
  PyObject *key = make_key(options, operands, count, flat);
  if (!key) return NULL;
  PyObject *plan = Py_XNewRef(PyDict_GetItemWithError(table, key));
  Py_DECREF(key);
  return plan;
}

static PyObject *find_and_run(PyObject *table, PyObject *options, PyObject *const *operands,
                              Py_ssize_t count) {
  PyArrayObject *flat = common_flat_shape(operands, count);
  PyObject *plan = flat ? find(table, options, operands, count, flat) : NULL, *result = NULL;
  if (!plan && !PyErr_Occurred()) plan = find(table, options, operands, count, flat = NULL);
  if (plan && !spoils_any(operands, count)) result = carry_out(plan, operands, flat, NULL);
  Py_XDECREF(plan);
  return result;
}

/* A NumPy scalar, such as `x.max()`, is planned as the 0-d array that holds it. */
static PyObject *run_with_numpy_scalars(PyObject *table, PyObject *options,
                                        PyObject *const *operands, Py_ssize_t count) {
  PyObject *taken[KEY_WORDS], *result = NULL;
  Py_ssize_t made = 0, scalars = 0;
  for (; made < count && made < KEY_WORDS; made++) {
    bool is_scalar = made && PyArray_IsScalar(operands[made], Number);
    taken[made] = is_scalar ? PyArray_FromScalar(operands[made], NULL) : Py_NewRef(operands[made]);
    if (!taken[made]) break;
    scalars += is_scalar;
  }
  if (scalars && made == count) result = find_and_run(table, options, taken, count);
  while (made--) Py_DECREF(taken[made]);
  return result;
}

/* call(table, on_miss, options, out, *operands) */
PyObject *akg_py_call(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  PyObject *table = args[0], *options = args[2], *const *operands = args + 3;
  Py_ssize_t count = nargs - 3;
  PyObject *result = find_and_run(table, options, operands, count);
  if (!result && !PyErr_Occurred()) result = run_with_numpy_scalars(table, options, operands, count);
  if (result && !PyLong_CheckExact(result)) return result;

  /* Python takes the same steps again, and has the words for whatever went wrong. */
  Py_XDECREF(result);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  PyObject *rest = PyTuple_New(count - 1);
  if (!rest) return NULL;
  for (Py_ssize_t index = 1; index < count; index++)
    PyTuple_SetItem(rest, index - 1, Py_NewRef(operands[index]));
  result = PyObject_CallFunctionObjArgs(args[1], options, operands[0], rest, NULL);
  Py_DECREF(rest);
  return result;
}

/* run(plan, words, out, *operands) */
PyObject *akg_py_run(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  return carry_out(args[0], args + 2, common_flat_shape(args + 2, nargs - 2), args[1]);
}

/* key(is_flat, options, out, *operands) */
PyObject *akg_py_key(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  PyArrayObject *flat = args[0] == Py_True ? common_flat_shape(args + 2, nargs - 2) : NULL;
  PyObject *key = make_key(args[1], args + 2, nargs - 2, flat);
  return key || PyErr_Occurred() ? key : Py_NewRef(Py_None);
}

/* is_flat(out, *operands) */
PyObject *akg_py_is_flat(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  return PyBool_FromLong(common_flat_shape(args, nargs) != NULL);
}

/* overlaps(out, *operands) */
PyObject *akg_py_overlaps(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  return PyBool_FromLong(spoils_any(args, nargs));
}
