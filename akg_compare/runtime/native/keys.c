/* Describes a call's operands, so that calls which one plan can serve get one key. */
#include "dispatch.h"

#include <stdlib.h>

/* `layout.py` compiles in a last axis up to this long, from this many elements. */
enum { SHORT_AXIS = 16, SHORT_AXIS_FROM = 1 << 14 };
/* Calls below this many elements are all of one order of magnitude. */
enum { SMALL_BITS = 11 };

static PyObject *with_options(PyObject *options, const void *start, const void *end) {
  PyObject *layout = PyBytes_FromStringAndSize(start, (const char *)end - (const char *)start);
  if (!layout || options == Py_None) return layout;
  PyObject *key = PyTuple_Pack(2, layout, options);
  Py_DECREF(layout);
  return key;
}

PyObject *akg_exact_key(PyObject *options, const akg_call *call, int device) {
  int64_t numbers[KEY_LENGTH], *end = numbers;
  *end++ = (int64_t)(device + 1) << 32;
  for (Py_ssize_t index = 0; index < call->count; index++) {
    const akg_operand *array = call->operands + index;
    int rank = array->rank;
    if (end + 1 + 2 * rank > numbers + KEY_LENGTH || !(*end++ = array->kind)) return NULL;
    for (int axis = 0; axis < rank; axis++) *end++ = array->shape[axis], *end++ = array->strides[axis];
  }
  return with_options(options, numbers, end);
}

/* Says whether a stride is one that kernels compile in, how many of the array's are smaller, and
 * which axis runs straight on into this one. */
static uint32_t role_of_stride(const akg_operand *array, int axis) {
  npy_intp stride = array->strides[axis], item = array->itemsize;
  uint32_t role = !stride ? 1 : stride == item ? 2 : stride == -item ? 3 : stride == 2 * item ? 4 : 0;
  uint32_t smaller = 0, inner = 0;
  for (int other = 0; other < array->rank; other++) {
    npy_intp size = array->shape[other], step = array->strides[other];
    if (size == 1) continue;
    smaller += labs(step) < labs(stride);
    if (step * size == stride) inner = other + 1;
  }
  return role | smaller << 3 | inner << 9;
}

/* Returns the elements of the operands' broadcast, or 0 if no family should hold the call. */
static int64_t broadcast_elements(const akg_call *call) {
  int64_t sizes[NPY_MAXDIMS], elements = 1;
  int rank = 0;
  for (Py_ssize_t index = 0; index < call->count; index++) {
    const akg_operand *array = call->operands + index;
    for (int back = 0; back < array->rank; back++) {
      int64_t size = array->shape[array->rank - 1 - back];
      if (!size) return 0;
      if (back == rank || size > sizes[back]) sizes[back] = size;
      rank += back == rank;
    }
  }
  while (rank--)
    if (__builtin_mul_overflow(elements, sizes[rank], &elements)) return 0;
  return elements >> 60 ? 0 : elements;
}

PyObject *akg_family_key(PyObject *options, const akg_call *call, int device, akg_geometry *geometry) {
  int64_t elements = broadcast_elements(call);
  const akg_operand *out = call->operands;
  /* Whether any other `out` overlaps itself depends on the exact strides. */
  if (!elements || (out->is_array && !out->is_dense && !akg_is_dense(out, true))) return NULL;
  uint32_t words[KEY_LENGTH], *end = words;
  *end++ = (64 - __builtin_clzll(elements | 1 << (SMALL_BITS - 1))) | (device + 1) << 8;
  geometry->count = 0;
  for (Py_ssize_t index = 0; index < call->count; index++) {
    const akg_operand *array = call->operands + index;
    int rank = array->rank;
    if (end + 1 + rank > words + KEY_LENGTH || geometry->count + 2 * rank > GEOMETRY_LENGTH) return NULL;
    if (!(*end++ = array->kind)) return NULL;
    for (int axis = 0; axis < rank; axis++) {
      int64_t size = array->shape[axis], *numbers = geometry->numbers;
      int first = 0;
      numbers[geometry->count++] = size, numbers[geometry->count++] = array->strides[axis];
      while (numbers[first] != size) first += 2;
      uint32_t length = size == 1 || (size <= SHORT_AXIS && elements >= SHORT_AXIS_FROM) ? size : 0;
      uint32_t role = size == 1 || array->is_dense ? 0 : role_of_stride(array, axis);
      *end++ = length | first << 5 | role << 13;
    }
  }
  return with_options(options, words, end);
}
