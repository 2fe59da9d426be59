/* Describes a call's operands in one form, whichever library and device they are of. */
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

enum { NO_OUT = 1, PYTHON_FLOAT, PYTHON_INT, PYTHON_BOOL };

static uint32_t kind_of_array(const akg_operand *array) {
  return (array->type + 1) << 16 | array->rank << 8 | array->is_dense;
}

static uint32_t kind_of_scalar(PyObject *scalar) {
  return PyFloat_CheckExact(scalar) ? PYTHON_FLOAT : PyLong_CheckExact(scalar) ? PYTHON_INT : PyBool_Check(scalar) ? PYTHON_BOOL : 0;
}

static void describe_array(akg_operand *operand, PyArrayObject *array, bool is_out) {
  operand->data = PyArray_DATA(array), operand->shape = PyArray_DIMS(array), operand->strides = PyArray_STRIDES(array);
  operand->rank = PyArray_NDIM(array), operand->itemsize = PyArray_ITEMSIZE(array), operand->type = PyArray_TYPE(array);
  operand->is_array = true, operand->is_dense = PyArray_IS_C_CONTIGUOUS(array);
  bool is_plain = PyArray_ISALIGNED(array) && PyArray_ISNOTSWAPPED(array) && (!is_out || PyArray_ISWRITEABLE(array));
  operand->kind = is_plain ? kind_of_array(operand) : 0;
}

/* A NumPy scalar, such as `x.max()`, is planned as a 0-d array, or on a GPU as a number of its dtype. */
static bool describe_numpy_scalar(akg_operand *operand, int device) {
  if (!(operand->owned = PyArray_FromScalar(operand->object, NULL))) return false;
  PyArrayObject *array = (PyArrayObject *)operand->owned;
  if (device == HOST) return describe_array(operand, array, false), true;
  int type = PyArray_TYPE(array);
  operand->object = operand->owned = PyArray_ToList(array);
  Py_DECREF(array);
  if (operand->object && kind_of_scalar(operand->object)) operand->kind = (type + 1) << 16 | PYTHON_FLOAT;
  return operand->object;
}

bool akg_is_dense(const akg_operand *array, bool is_reversed) {
  npy_intp dense = array->itemsize;
  for (int turn = 0; turn < array->rank; turn++) {
    int axis = is_reversed ? turn : array->rank - 1 - turn;
    if (array->shape[axis] != 1 && array->strides[axis] != dense) return false;
    dense *= array->shape[axis];
  }
  return true;
}

static bool make_room(akg_call *call, Py_ssize_t count) {
  if (count <= OPERANDS_ON_STACK) return true;
  akg_operand *room = malloc(count * sizeof *room);
  if (!room) return PyErr_NoMemory();
  memcpy(room, call->operands, call->count * sizeof *room);
  if (call->operands != call->few) free(call->operands);
  return call->operands = room, true;
}

bool akg_describe(akg_call *call, PyObject *const *objects, Py_ssize_t count) {
  call->operands = call->few, call->count = call->axes_used = 0, call->tensor = NULL, call->device = HOST;
  if (!make_room(call, count)) return false;
  bool has_arrays = false, has_others = false;
  for (Py_ssize_t index = 0; index < count; index++) {
    akg_operand *operand = call->operands + call->count++;
    PyObject *object = objects[index];
    *operand = (akg_operand){object};
    if (as_array(object)) describe_array(operand, as_array(object), !index), has_arrays = true;
    else if ((operand->kind = index ? kind_of_scalar(object) : object == Py_None)) continue;
    else if (!akg_is_tensor(object)) has_others = true;
    else if (akg_describe_tensor(call, operand)) operand->kind = kind_of_array(operand);
    else return false;
  }
  for (Py_ssize_t index = 1; has_others && index < count; index++)
    if (PyArray_IsScalar(objects[index], Number) && !describe_numpy_scalar(call->operands + index, call->device))
      return false;
  return !call->tensor || !(as_array(objects[0]) || (has_arrays && call->device != HOST));
}

bool akg_append_arrays(akg_call *call, PyObject *arrays) {
  Py_ssize_t count = PyTuple_Size(arrays);
  if (!make_room(call, call->count + count)) return false;
  for (Py_ssize_t index = 0; index < count; index++) {
    akg_operand *operand = call->operands + call->count++;
    *operand = (akg_operand){PyTuple_GetItem(arrays, index)};
    describe_array(operand, (PyArrayObject *)operand->object, false);
  }
  return true;
}

void akg_truncate(akg_call *call, Py_ssize_t count) {
  while (call->count > count) {
    PyObject *owned = call->operands[--call->count].owned;
    Py_XDECREF(owned);
  }
}

void akg_forget(akg_call *call) {
  akg_truncate(call, 0);
  if (call->operands != call->few) free(call->operands);
}

static void span(const akg_operand *array, char **first, char **last) {
  *first = array->data, *last = *first + array->itemsize;
  for (int axis = 0; axis < array->rank; axis++) {
    npy_intp reach = (array->shape[axis] - 1) * array->strides[axis];
    *(reach < 0 ? first : last) += reach;
  }
}

/* Writing over the same element that was just read is safe; any other overlap is not. */
static bool may_clobber(const akg_operand *out, const akg_operand *input, bool in_place) {
  char *out_first, *out_last, *first, *last;
  span(out, &out_first, &out_last), span(input, &first, &last);
  if (out_last <= first || last <= out_first) return false;
  if (!in_place) return true;
  if (out->data != input->data || out->rank != input->rank || out->type != input->type || PyTypeNum_ISCOMPLEX(out->type))
    return true;
  for (int axis = 0; axis < out->rank; axis++)
    if (out->shape[axis] != input->shape[axis] || out->strides[axis] != input->strides[axis]) return true;
  return false;
}

bool akg_overlaps(const akg_call *call, bool in_place) {
  for (Py_ssize_t index = 1; call->operands->is_array && index < call->count; index++)
    if (call->operands[index].is_array && may_clobber(call->operands, call->operands + index, in_place)) return true;
  return false;
}
