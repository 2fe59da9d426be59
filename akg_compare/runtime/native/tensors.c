/* torch's side of a call, through DLPack's table of C functions and torch's own C methods.
 * Any unusual tensor is left to `interop/torch_tensors.py`. */
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

enum { CPU = 1, CUDA = 2, UINT = 1, COMPLEX = 5, MOST_FETCHED = 1 << 20 };

typedef struct {
  uint32_t version[2];
  void *older;
  int (*allocate)(dl_tensor *, dl_managed **, void *, void (*)(void *, const char *, const char *));
  void *export_managed;
  void *import_managed;
  int (*describe)(void *, dl_tensor *);
  int (*current_stream)(int32_t, int32_t, void **);
} dl_exchange;

/* What `know_tensors` is given. Methods come unbound, which spares each call their lookup. */
enum {
  TENSOR, PARAMETER, CAPSULE, DTYPES, TORCH_DTYPES, STREAMS, EMPTY, EMPTY_ON_HOST, EMPTY_HERE, CURRENT_DEVICE,
  ON_GRADIENT, FORWARD_AD, DUAL_LEVEL, IS_GRAD_ENABLED, INCREMENT_VERSION, DEFAULT_DTYPE, IS_AUTOCAST,
  REQUIRES_GRAD, IS_NEG, IS_CONJ, RECORD_STREAM, STORAGE, DATA_PTR, NBYTES, RESIZABLE,
  MODE_TESTS, KNOWN = MODE_TESTS + 3,
};
static PyObject *known[KNOWN];
static struct direct {
  PyCFunction function;
  PyObject *self;
  bool is_tried;
} direct[KNOWN];
static const dl_exchange *exchange;
static PyObject *latest_stream;
static akg_queue latest_queue;

bool akg_is_tensor(PyObject *object) {
  return exchange && ((PyObject *)Py_TYPE(object) == known[TENSOR] || (PyObject *)Py_TYPE(object) == known[PARAMETER]);
}

/* Calls one of `known` with at most this argument. Python's way to a C function without
 * parameters costs as much as most of these do, so after the first time it is called directly. */
static PyObject *apply(int function, PyObject *object) {
  struct direct *own = direct + function;
  if (own->function) return own->function(object ?: own->self, NULL);
  PyObject *callable = known[function], *bound = NULL;
  if (!own->is_tried && !object) bound = Py_NewRef(callable);
  if (!own->is_tried && object && Py_IS_TYPE(callable, &PyMethodDescr_Type))
    if (!(bound = PyObject_CallMethod(callable, "__get__", "O", object))) return NULL;
  own->is_tried = true;
  if (bound && PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS)
    own->function = PyCFunction_GetFunction(bound), own->self = object ? NULL : PyCFunction_GetSelf(bound);
  Py_XDECREF(bound);
  return PyObject_CallFunctionObjArgs(callable, object, NULL);
}

/* Takes a call's result, an int or a bool. Returns -1 if the call failed. */
static int64_t number_of(PyObject *result) {
  int64_t number = result == Py_False ? 0 : result ? PyLong_AsSsize_t(result) : -1;
  Py_XDECREF(result);
  return number;
}

/* Calls a method that gives an int or a bool, or a function of torch's that does. */
static int64_t query(PyObject *object, int method) { return number_of(apply(method, object)); }

static int64_t query_torch(int function) { return query(NULL, function); }

static PyObject *dtype_of(const dl_tensor *tensor) {
  static PyObject *latest;
  static long latest_type;
  long type = tensor->code << 8 | tensor->bits;
  if (latest && type == latest_type) return latest;
  PyObject *key = PyLong_FromLong(type);
  latest = key ? PyDict_GetItem(known[DTYPES], key) : NULL, latest_type = type;
  Py_XDECREF(key);
  return latest;
}

/* The table refuses sparse, meta and wrapped tensors, and checks nothing else. */
static PyObject *describe(akg_operand *operand, npy_intp *axes, int most_rank, int *device) {
  dl_tensor found;
  PyObject *tensor = operand->object, *dtype;
  if (exchange->describe(tensor, &found) || (found.device_type != CPU && found.device_type != CUDA)) return NULL;
  if (found.lanes != 1 || found.rank > most_rank || (found.rank && !found.strides) || !(dtype = dtype_of(&found))) return NULL;
  npy_intp *shape = axes, *strides = axes + found.rank, itemsize = found.bits / 8, reach = itemsize;
  for (int axis = 0; axis < found.rank; axis++) {
    if (!(shape[axis] = found.shape[axis])) return NULL;
    strides[axis] = found.strides[axis] * itemsize, reach += (shape[axis] - 1) * strides[axis];
  }
  *operand = (akg_operand){tensor, NULL, found.data + found.byte_offset, shape, strides, 0, found.rank, itemsize,
                           ((PyArray_Descr *)dtype)->type_num, true, true};
  operand->is_dense = akg_is_dense(operand, false), *device = found.device_type == CPU ? HOST : found.device;
  int64_t first = (intptr_t)operand->data;
  if (first & ((itemsize >> (found.code == COMPLEX)) - 1)) return NULL;
  if (query(tensor, IS_NEG) || (found.code == COMPLEX && query(tensor, IS_CONJ))) return NULL;
  /* A tensor keeps its shape when its storage is freed or shrunk. */
  int64_t start = (operand->owned = apply(STORAGE, tensor)) ? query(operand->owned, DATA_PTR) : -1;
  return start > 0 && first >= start && first + reach <= start + query(operand->owned, NBYTES) ? dtype : NULL;
}

bool akg_describe_tensor(akg_call *call, akg_operand *operand) {
  for (int test = MODE_TESTS; !call->tensor && test < KNOWN; test++)
    if (query_torch(test)) return false;
  if (operand == call->operands && query(operand->object, REQUIRES_GRAD)) return false;
  int device, room = (GEOMETRY_LENGTH - call->axes_used) / 2;
  if (!describe(operand, call->axes + call->axes_used, room < NPY_MAXDIMS ? room : NPY_MAXDIMS, &device)) return false;
  call->axes_used += 2 * operand->rank;
  if (!call->tensor) call->tensor = operand->object, call->device = device;
  return device == call->device;
}

static bool has_duals(void) { return number_of(PyObject_GetAttr(known[FORWARD_AD], known[DUAL_LEVEL])) >= 0; }

PyObject *akg_with_settings(PyObject *options, PyObject *const *objects, Py_ssize_t count) {
  char classes[count + 1];
  for (Py_ssize_t index = 0; index < count; index++) {
    PyObject *type = (PyObject *)Py_TYPE(objects[index]);
    classes[index] = type == known[TENSOR] ? 1 : type == known[PARAMETER] ? 2 : as_array(objects[index]) ? 3 : 0;
    /* A call that needs a gradient may take another route, so it must not find the plan of one that does not. */
    int64_t needs_gradient = akg_is_tensor(objects[index]) ? query(objects[index], REQUIRES_GRAD) : 0;
    if (needs_gradient > 0) needs_gradient = query_torch(IS_GRAD_ENABLED);
    if (needs_gradient < 0) return NULL;
    classes[index] |= needs_gradient << 2;
  }
  if ((classes[count] = query_torch(IS_AUTOCAST)) < 0) return NULL;
  classes[count] |= has_duals() << 1;
  return Py_BuildValue("(Oy#N)", options, classes, count + 1, apply(DEFAULT_DTYPE, NULL));
}

static bool find_stream(int device, akg_queue *queue, int *is_eager) {
  void *stream;
  int64_t capture;
  if (exchange->current_stream(CUDA, device, &stream)) return false;
  *queue = (akg_queue){device, (intptr_t)stream};
  return !akg_cuda_capture(queue, &capture) && (*is_eager = !capture, true);
}

/* Calls `record_stream` every time: a storage that is freed and regrown silently loses the record. */
static bool reserve(const akg_operand *tensor, PyObject *stream) {
  /* A storage that cannot grow is another library's memory, which Python must hold. */
  if (query(tensor->owned, RESIZABLE) != 1) return false;
  PyObject *done = PyObject_CallFunctionObjArgs(known[RECORD_STREAM], tensor->object, stream, NULL);
  Py_XDECREF(done);
  return done;
}

/* Returns torch's object for the current stream. */
static PyObject *stream_of(const akg_queue *queue) {
  if (latest_stream && !memcmp(queue, &latest_queue, sizeof *queue)) return Py_NewRef(latest_stream);
  PyObject *key = Py_BuildValue("(LL)", (long long)queue->device, (long long)queue->stream);
  PyObject *stream = key ? PyObject_GetItem(known[STREAMS], key) : NULL, *old = latest_stream;
  latest_stream = Py_XNewRef(stream), latest_queue = *queue;
  Py_XDECREF(key); Py_XDECREF(old);
  return stream;
}

bool akg_open_queue(const akg_call *call, akg_queue *queue, int *is_eager) {
  PyObject *stream = find_stream(call->device, queue, is_eager) ? stream_of(queue) : NULL;
  bool is_open = stream;
  for (const akg_operand *each = call->operands; is_open && each < call->operands + call->count; each++)
    is_open = !each->is_tensor || reserve(each, stream);
  Py_XDECREF(stream);
  return is_open;
}

static PyObject *tuple_of(const int64_t *numbers, int64_t count, int64_t unit) {
  PyObject *tuple = PyTuple_New(count);
  for (int64_t index = 0; tuple && index < count; index++) {
    PyObject *number = PyLong_FromLongLong(numbers[index] / unit);
    if (!number || PyTuple_SetItem(tuple, index, number)) Py_CLEAR(tuple);
  }
  return tuple;
}

/* Not by the table, which ignores strides, and gives a tensor that torch takes for another
 * library's: `resize_` would fail on it, and `record_stream` would do nothing. */
static PyObject *empty(const akg_call *call, PyObject *dtype, int64_t rank, const int64_t *sizes, const int64_t *steps, int64_t *address) {
  PyObject *shape = tuple_of(sizes, rank, 1), *tensor = NULL, *quick = known[call->device == HOST ? EMPTY_ON_HOST : EMPTY_HERE];
  PyObject *strides = shape ? tuple_of(steps, rank, PyDataType_ELSIZE((PyArray_Descr *)dtype)) : NULL;
  PyObject *type = strides ? PyObject_GetItem(known[TORCH_DTYPES], (PyObject *)((PyArray_Descr *)dtype)->typeobj) : NULL;
  if (type && quick != Py_None && (call->device == HOST || query_torch(CURRENT_DEVICE) == call->device)) {
    tensor = PyObject_CallFunctionObjArgs(quick, shape, strides, type, NULL);
  } else if (type && !PyErr_Occurred()) {
    PyObject *given = PyTuple_Pack(2, shape, strides);
    PyObject *named = given ? Py_BuildValue("{sOsN}", "dtype", type, "device", PyObject_GetAttrString(call->tensor, "device")) : NULL;
    tensor = named ? PyObject_Call(known[EMPTY], given, named) : NULL;
    Py_XDECREF(given); Py_XDECREF(named);
  }
  Py_XDECREF(shape); Py_XDECREF(strides); Py_XDECREF(type);
  dl_tensor made;
  if (tensor && exchange->describe(tensor, &made)) Py_CLEAR(tensor);
  if (tensor) *address = (intptr_t)made.data + made.byte_offset;
  return tensor;
}

/* The start of c10::DataPtr, and of the c10::StorageImpl that holds one. */
typedef struct { void *data; void (*deleter)(void *); void *context; } data_pointer;
typedef struct { void *methods; uint64_t references; data_pointer memory; } storage_head;

/* Frees a new tensor's memory, and gives it other memory of that size. This is C++'s `set_data_ptr`,
 * which Python lacks: a storage that Python makes over given memory can never be resized.
 * It changes nothing unless the storage has the expected layout. */
static bool replace_memory(PyObject *tensor, int64_t address, data_pointer other) {
  PyObject *storage = apply(STORAGE, tensor);
  storage_head *head = (storage_head *)(storage ? number_of(PyObject_GetAttrString(storage, "_cdata")) : -1);
  bool fits = (intptr_t)head > 0 && (intptr_t)head->memory.data == address && (intptr_t)head->memory.context == address;
  if (fits) head->memory.deleter(head->memory.context), head->memory = other;
  Py_XDECREF(storage);
  return PyErr_Clear(), fits;
}

PyObject *akg_new_tensor(const akg_call *call, PyObject *dtype, const int64_t *request, int64_t rank, int64_t *address) {
  PyObject *tensor = empty(call, dtype, rank, request + 2, request + 2 + rank, address);
  void *pooled = tensor && call->device == HOST ? akg_pool_take(request[0]) : NULL;
  if (pooled && replace_memory(tensor, *address, (data_pointer){pooled, akg_pool_give_back, pooled})) *address = (intptr_t)pooled;
  else akg_pool_give_back(pooled);
  return tensor;
}

/* Python tries again, and raises the error. */
static void ignore_error(void *context, const char *kind, const char *message) {}

void *akg_new_scratch(const akg_call *call, int64_t bytes, int64_t *address) {
  dl_managed *made;
  if (exchange->allocate(&(dl_tensor){NULL, CUDA, call->device, 1, UINT, 8, 1, &bytes}, &made, NULL, ignore_error)) return NULL;
  return *address = (intptr_t)made->tensor.data + made->tensor.byte_offset, made;
}

void akg_free_scratch(void *scratch) {
  if (scratch) akg_end_loan(scratch, true);
}

/* as_tensor(array) */
PyObject *akg_py_as_tensor(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  PyArrayObject *array = as_array(args[0]);
  if (!exchange || known[EMPTY_ON_HOST] == Py_None || !array || !PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA)) Py_RETURN_NONE;
  int64_t address;
  const int64_t *shape = (int64_t *)PyArray_DIMS(array), *strides = (int64_t *)PyArray_STRIDES(array);
  PyObject *tensor = empty(&(akg_call){.device = HOST}, (PyObject *)PyArray_DESCR(array), PyArray_NDIM(array), shape, strides, &address);
  if (!tensor || !PyArray_SIZE(array)) return akg_or_none(tensor);
  if (replace_memory(tensor, address, (data_pointer){PyArray_DATA(array), akg_release_owner, array})) Py_INCREF(args[0]);
  else Py_CLEAR(tensor);
  return akg_or_none(tensor);
}

static bool notify(int function, PyObject *argument) {
  PyObject *answer = argument ? apply(function, argument) : NULL;
  Py_XDECREF(answer);
  return answer;
}

bool akg_tell_autograd(const akg_call *call, bool is_inexact) {
  if (call->operands->is_tensor) {
    PyObject *written = PyTuple_Pack(1, call->operands->object);
    bool is_notified = notify(INCREMENT_VERSION, written);
    Py_XDECREF(written);
    if (!is_notified) return false;
  }
  if (!is_inexact) return true;
  bool is_dual = has_duals();
  for (const akg_operand *each = call->operands + 1; each < call->operands + call->count && !PyErr_Occurred(); each++)
    if (each->is_tensor && (is_dual || (query(each->object, REQUIRES_GRAD) > 0 && query_torch(IS_GRAD_ENABLED) > 0)))
      notify(ON_GRADIENT, each->object);
  return !PyErr_Occurred();
}

static PyObject *array_at(char *data, const akg_operand *tensor, PyObject *dtype) {
  return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), tensor->rank, tensor->shape,
                              tensor->strides, data, NPY_ARRAY_WRITEABLE, NULL);
}

/* view_tensor(tensor) */
PyObject *akg_py_view_tensor(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  akg_operand tensor = {args[0]};
  npy_intp axes[2 * NPY_MAXDIMS];
  int device;
  PyObject *dtype = akg_is_tensor(args[0]) ? describe(&tensor, axes, NPY_MAXDIMS, &device) : NULL;
  PyObject *array = dtype && device == HOST ? array_at(tensor.data, &tensor, dtype) : NULL;
  if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(args[0]))) Py_CLEAR(array);
  Py_XDECREF(tensor.owned);
  return akg_or_none(array);
}

static PyObject *fetched(const akg_call *call) {
  const akg_operand *tensors = call->operands + 1;
  Py_ssize_t count = call->count - 1, total = 0;
  akg_span spans[count];
  for (Py_ssize_t index = 0; index < count; total += spans[index++].bytes) {
    const akg_operand *each = tensors + index;
    if (!each->is_tensor || !each->is_dense) return NULL;
    spans[index] = (akg_span){(intptr_t)each->data, each->itemsize * PyArray_MultiplyList(each->shape, each->rank)};
  }
  akg_queue queue;
  int is_eager, status;
  char *content = total <= MOST_FETCHED && find_stream(call->device, &queue, &is_eager) && is_eager ? malloc(total) : NULL;
  if (!content) return NULL;
  Py_BEGIN_ALLOW_THREADS
  status = akg_cuda_read(&queue, spans, count, content);
  Py_END_ALLOW_THREADS
  PyObject *values = status ? NULL : PyList_New(count);
  for (Py_ssize_t index = 0, offset = 0; values && index < count; offset += spans[index++].bytes) {
    PyObject *dtype = (PyObject *)PyArray_DescrFromType(tensors[index].type);
    PyObject *array = dtype ? array_at(content + offset, tensors + index, dtype) : NULL;
    PyObject *value = array ? PyArray_ToList((PyArrayObject *)array) : NULL;
    Py_XDECREF(dtype); Py_XDECREF(array);
    if (!value || PyList_SetItem(values, index, value)) Py_CLEAR(values);
  }
  free(content);
  return values;
}

/* fetch(*tensors) */
PyObject *akg_py_fetch(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  if (!nargs || nargs > KEY_LENGTH || !akg_is_tensor(args[0])) Py_RETURN_NONE;
  PyObject *objects[nargs + 1];
  for (Py_ssize_t index = 0; index <= nargs; index++) objects[index] = index ? args[index - 1] : Py_None;
  akg_call call;
  PyObject *values = akg_describe(&call, objects, nargs + 1) && call.device != HOST ? fetched(&call) : NULL;
  akg_forget(&call);
  return akg_or_none(values);
}

/* with_settings(options, out, *operands) */
PyObject *akg_py_with_settings(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  for (Py_ssize_t index = 1; index < nargs; index++)
    if (akg_is_tensor(args[index])) return akg_with_settings(args[0], args + 1, nargs - 1);
  Py_RETURN_NONE;
}

/* know_tensors(*known) */
PyObject *akg_py_know_tensors(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  if (nargs != KNOWN) return PyErr_Format(PyExc_TypeError, "know_tensors takes %d arguments", KNOWN);
  const dl_exchange *found = PyCapsule_GetPointer(args[CAPSULE], "dlpack_exchange_api");
  if (!found) return NULL;
  exchange = NULL;
  Py_CLEAR(latest_stream);
  for (int index = 0; index < KNOWN; index++) {
    PyObject *old = known[index];
    known[index] = Py_NewRef(args[index]), direct[index] = (struct direct){0};
    Py_XDECREF(old);
  }
  exchange = found->version[0] == 1 && found->describe ? found : NULL;
  Py_RETURN_NONE;
}
