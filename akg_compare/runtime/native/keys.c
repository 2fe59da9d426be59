/* Describes a call's operands, so that calls which one plan can serve get one key. */
#include "dispatch.h"

#include <stdlib.h>

/* `layout.py` compiles in a last axis up to this long, from this many elements. */
enum { SHORT_AXIS = 16, SHORT_AXIS_FROM = 1 << 14 };
/* Calls below this many elements are all of one order of magnitude. */
enum { SMALL_BITS = 11 };

/* Returns what a key says of an operand apart from its axes, or 0 if it is not a plain one. */
static uint32_t kind_of(PyObject *operand, bool is_out) {
  PyArrayObject *array = as_array(operand);
  if (!array) {
    if (is_out) return operand == Py_None;
    return PyFloat_CheckExact(operand) ? 2 : PyLong_CheckExact(operand) ? 3 : PyBool_Check(operand) ? 4 : 0;
  }
  if (!PyArray_ISALIGNED(array) || !PyArray_ISNOTSWAPPED(array)) return 0;
  if (is_out && !PyArray_ISWRITEABLE(array)) return 0;
  return (PyArray_TYPE(array) + 1) << 16 | PyArray_NDIM(array) << 8 | PyArray_IS_C_CONTIGUOUS(array);
}

static PyObject *with_options(PyObject *options, const void *start, const void *end) {
  PyObject *layout = PyBytes_FromStringAndSize(start, (const char *)end - (const char *)start);
  if (!layout || options == Py_None) return layout;
  PyObject *key = PyTuple_Pack(2, layout, options);
  Py_DECREF(layout);
  return key;
}

PyObject *akg_exact_key(PyObject *options, PyObject *const *operands, Py_ssize_t count) {
  int64_t numbers[KEY_LENGTH], *end = numbers;
  *end++ = 0;
  for (Py_ssize_t index = 0; index < count; index++) {
    PyArrayObject *array = as_array(operands[index]);
    int rank = array ? PyArray_NDIM(array) : 0;
    if (end + 1 + 2 * rank > numbers + KEY_LENGTH || !(*end++ = kind_of(operands[index], !index))) return NULL;
    for (int axis = 0; axis < rank; axis++) *end++ = PyArray_DIM(array, axis), *end++ = PyArray_STRIDE(array, axis);
  }
  return with_options(options, numbers, end);
}

/* Says whether a stride is one that kernels compile in, how many of the array's are smaller, and
 * which axis runs straight on into this one. */
static uint32_t role_of_stride(PyArrayObject *array, int axis) {
  npy_intp stride = PyArray_STRIDE(array, axis), item = PyArray_ITEMSIZE(array);
  uint32_t role = !stride ? 1 : stride == item ? 2 : stride == -item ? 3 : stride == 2 * item ? 4 : 0;
  uint32_t smaller = 0, inner = 0;
  for (int other = 0; other < PyArray_NDIM(array); other++) {
    npy_intp size = PyArray_DIM(array, other), step = PyArray_STRIDE(array, other);
    if (size == 1) continue;
    smaller += labs(step) < labs(stride);
    if (step * size == stride) inner = other + 1;
  }
  return role | smaller << 3 | inner << 9;
}

/* Returns the elements of the operands' broadcast, or 0 if no family should hold the call. */
static int64_t broadcast_elements(PyObject *const *operands, Py_ssize_t count) {
  int64_t sizes[NPY_MAXDIMS], elements = 1;
  int rank = 0;
  for (Py_ssize_t index = 0; index < count; index++) {
    PyArrayObject *array = as_array(operands[index]);
    for (int back = 0; array && back < PyArray_NDIM(array); back++) {
      int64_t size = PyArray_DIM(array, PyArray_NDIM(array) - 1 - back);
      if (!size) return 0;
      if (back == rank || size > sizes[back]) sizes[back] = size;
      rank += back == rank;
    }
  }
  while (rank--)
    if (__builtin_mul_overflow(elements, sizes[rank], &elements)) return 0;
  return elements >> 60 ? 0 : elements;
}

PyObject *akg_family_key(PyObject *options, PyObject *const *operands, Py_ssize_t count, akg_geometry *geometry) {
  int64_t elements = broadcast_elements(operands, count);
  PyArrayObject *out = as_array(operands[0]);
  /* Whether any other `out` overlaps itself depends on the very numbers. */
  if (!elements || (out && !PyArray_ISONESEGMENT(out))) return NULL;
  uint32_t words[KEY_LENGTH], *end = words;
  *end++ = 64 - __builtin_clzll(elements | 1 << (SMALL_BITS - 1));
  geometry->count = 0;
  for (Py_ssize_t index = 0; index < count; index++) {
    PyArrayObject *array = as_array(operands[index]);
    int rank = array ? PyArray_NDIM(array) : 0;
    if (end + 1 + rank > words + KEY_LENGTH || geometry->count + 2 * rank > GEOMETRY_LENGTH) return NULL;
    if (!(*end++ = kind_of(operands[index], !index))) return NULL;
    for (int axis = 0; axis < rank; axis++) {
      int64_t size = PyArray_DIM(array, axis), *numbers = geometry->numbers;
      int first = 0;
      numbers[geometry->count++] = size, numbers[geometry->count++] = PyArray_STRIDE(array, axis);
      while (numbers[first] != size) first += 2;
      uint32_t length = size == 1 || (size <= SHORT_AXIS && elements >= SHORT_AXIS_FROM) ? size : 0;
      uint32_t role = size == 1 || PyArray_IS_C_CONTIGUOUS(array) ? 0 : role_of_stride(array, axis);
      *end++ = length | first << 5 | role << 13;
    }
  }
  return with_options(options, words, end);
}
