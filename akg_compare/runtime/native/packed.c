/* An export's entry for TVM's FFI: checks the arguments against a table, and runs its list. */
#include <stdarg.h>
#include <stdio.h>

#include "ffi.h"

enum { RAISED = -1, WRONG_CPU = 5, NO_ROOM = 11 };

/* The FFI's functions are looked up in the process, since linking would make every user need them. */
#define FFI_TYPE(result, name, ...) typedef result ffi_##name(__VA_ARGS__);
FFI_FUNCTIONS(FFI_TYPE)
#define FFI(name) ({ static void *_Atomic found; (ffi_##name *)(found ?: (found = find_in_ffi("TVMFFI" #name))); })
#define COLD __attribute__((cold, noinline))

COLD static void *find_in_ffi(const char *name) {
  return dlsym(RTLD_DEFAULT, name) ?: dlsym(dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD), name);
}

typedef struct {
  /* For a ROOM. It is first, since the list hands its address back. */
  akg_own_room room;
  const akg_own_port *port;
  const dl_tensor *tensor;
  /* Its elements, and those that a ROOM needs. */
  int64_t size, needed;
  /* The shape and strides of a ROOM's result. */
  int64_t *axes;
  akg_number address, low, high;
  int is_dense;
} argument;

typedef struct {
  const akg_own_signature *signature;
  argument *arguments;
} packed_call;

COLD static void print_shape(FILE *file, const dl_tensor *tensor) {
  fputc('(', file);
  for (int axis = 0; axis < tensor->rank; axis++) fprintf(file, axis ? ", %ld" : "%ld", tensor->shape[axis]);
  fputs(tensor->rank == 1 ? ",)" : ")", file);
}

/* Raises an error, whose text may have the placeholders of `akg_own_error`. */
COLD static int fail(const packed_call *call, const char *kind, const char *format, ...) {
  char *text, *message = NULL;
  size_t length;
  va_list values;
  va_start(values, format);
  if (vasprintf(&text, format, values) < 0) text = NULL;
  va_end(values);
  FILE *file = text ? open_memstream(&message, &length) : NULL;
  if (file) {
    fprintf(file, "%s: ", call->signature->name);
    for (char *at = text; *at;) {
      if (*at++ != '\1') {
        fputc(at[-1], file);
        continue;
      }
      const dl_tensor *tensor = call->arguments[strtol(at, &at, 10)].tensor;
      long axis = strtol(at, &at, 10);
      axis < 0 ? print_shape(file, tensor) : (void)fprintf(file, "%ld", tensor->shape[axis]);
    }
    fclose(file);
  }
  ffi_ErrorSetRaisedFromCStr *set = FFI(ErrorSetRaisedFromCStr);
  set ? set(kind, message ?: "out of memory") : (void)fprintf(stderr, "%s: %s\n", kind, message ?: "");
  return free(text), free(message), RAISED;
}

COLD static int lacks_ffi(const packed_call *call) {
  return fail(call, "RuntimeError", "this process has no libtvm_ffi.so, or an old one; link the program with a recent one");
}

COLD static int wrong_kind(const packed_call *call, const akg_own_port *port, int type) {
  const char *given = type == FFI_NONE ? "None" : type == FFI_BOOL ? "a bool" : type == FFI_FLOAT ? "a float"
                      : type == FFI_INT || type == FFI_BIG_INT ? "an int"
                      : type == FFI_TENSOR || type == FFI_DL_TENSOR ? "a tensor" : "neither a tensor nor a real number";
  return fail(call, "TypeError", "%s is %s, but the kernel takes %s; pass %s", port->name, given, port->wanted,
              port->role < AKG_INPUT ? "one" : "such a tensor");
}

COLD static int wrong_dtype(const packed_call *call, const akg_own_port *port, const dl_tensor *tensor) {
  static const char names[][16] = {
      [DL_INT] = "int%d", [DL_UINT] = "uint%d", [DL_FLOAT] = "float%d", [DL_BFLOAT] = "bfloat%d",
      [DL_COMPLEX] = "complex%d", [DL_BOOL] = "bool", [DL_E4M3FN] = "float8_e4m3fn", [DL_E5M2] = "float8_e5m2"};
  char name[64];
  if (tensor->lanes == 1 && tensor->code <= DL_E5M2 && *names[tensor->code]) sprintf(name, names[tensor->code], tensor->bits);
  else sprintf(name, "DLPack's type (%d, %d, %d)", tensor->code, tensor->bits, tensor->lanes);
  return fail(call, "TypeError", "%s is a tensor of %s, but the kernel takes %s; convert it, or compile another",
              port->name, name, port->wanted);
}

COLD static int failed(const packed_call *call, int status) {
  for (argument *each = call->arguments; status == NO_ROOM && each < call->arguments + call->signature->count; each++)
    if (each->needed > each->size)
      return fail(call, "ValueError", "%s has room for %ld elements, but the result has %ld; pass a larger tensor",
                  each->port->name, each->size, each->needed);
  const akg_own_error *error = call->signature->errors;
  while (error->status && error->status != status) error++;
  if (error->status || status < CUDA_FAILED - 1) return fail(call, error->kind, "%s", error->text);
  return fail(call, "RuntimeError", "CUDA failed with status %d: %s; check the driver, the device and the stream",
              status, akg_cuda_explain(status - CUDA_FAILED));
}

/* As in Python, a bool serves for an int, and either for a float. */
static int take_scalar(const packed_call *call, const akg_own_port *port, const ffi_any *given, akg_number *number) {
  int type = given->type;
  if (type == FFI_FLOAT && port->role == AKG_FLOAT) return *number = given->integer, OK;
  if (type != FFI_BOOL && (port->role == AKG_BOOL || (type != FFI_INT && type != FFI_BIG_INT)))
    return wrong_kind(call, port, type);
  *number = type == FFI_BOOL ? !!given->integer : given->integer;
  if (type == FFI_BIG_INT) {
    if (!FFI(BigIntGetContentByteArray)) return lacks_ffi(call);
    ffi_bytes words = FFI(BigIntGetContentByteArray)(given);
    if (words.size > sizeof *number)
      return fail(call, "OverflowError", "%s does not fit in 128 bits; pass a smaller int, or a float", port->name);
    *number = words.data[words.size - 1] & 0x80 ? -1 : 0;
    memcpy(number, words.data, words.size);
  }
  if (port->role == AKG_FLOAT) {
    akg_float_state callers = akg_own_ieee_defaults();
    *(volatile akg_number *)number = akg_own_bits((double)*(volatile akg_number *)number);
    akg_own_restore_floats(callers);
  }
  return OK;
}

/* A request is the bytes, the array's number, its shape, and its strides in bytes. */
static int note_shape(akg_caller *caller, const int64_t *request, int64_t rank, int64_t *address) {
  argument *own = (argument *)caller;
  for (int axis = 0; axis < 2 * rank; axis++) own->axes[axis] = request[2 + axis] / (axis < rank ? 1 : own->room.itemsize);
  own->needed = own->size;
  return akg_own_take_room(caller, request, rank, address);
}

/* Its numbers are its address, its shape, and its strides in real numbers. */
static int take_tensor(const packed_call *call, argument *own, const ffi_any *given, akg_number *numbers) {
  const akg_own_port *port = own->port;
  if (given->type != FFI_TENSOR && given->type != FFI_DL_TENSOR) return wrong_kind(call, port, given->type);
  if (!given->pointer) return wrong_kind(call, port, FFI_NONE);
  const dl_tensor *tensor = own->tensor = given->type == FFI_TENSOR ? &((ffi_tensor *)given->pointer)->tensor : given->pointer;
  int place = own - call->arguments, rank = tensor->rank, where = tensor->device_type, is_cuda = call->signature->is_cuda;
  if (tensor->code != port->code || tensor->bits != port->bits || tensor->lanes != 1) return wrong_dtype(call, port, tensor);
  if (rank < 0 || (rank != port->rank && port->role != AKG_ROOM))
    return fail(call, "ValueError", "%s has rank %d, but the kernel takes %s; reshape it, or compile another", port->name,
                rank, port->wanted);
  int is_on_gpu = where == DL_CUDA || where == DL_CUDA_MANAGED, is_on_host = where == DL_CPU || where == DL_CUDA_HOST;
  if (is_cuda ? !is_on_gpu : !is_on_host)
    return fail(call, "ValueError", "%s is on %s, but the kernel is for %s; move it, or compile for its device", port->name,
                is_on_gpu ? "a CUDA device" : is_on_host ? "the CPU" : "another kind of device", is_cuda ? "CUDA" : "the CPU");

  int itemsize = port->bits / 8, width = port->code == DL_COMPLEX ? 2 : 1, is_empty = 0, is_bad = rank && !tensor->shape;
  if (is_bad) return fail(call, "ValueError", "%s has a null shape; fill in its DLTensor", port->name);
  own->low = own->high = *numbers = own->address = (uintptr_t)tensor->data + tensor->byte_offset;
  own->high += itemsize, own->size = own->is_dense = 1;
  for (int axis = 0; axis < rank; axis++) is_empty |= !tensor->shape[axis];
  for (int axis = rank; axis--;) {
    /* An axis of size 1 may have any stride. The dense one lets the faster kernel match. */
    int64_t size = tensor->shape[axis], stride = tensor->strides && size != 1 ? tensor->strides[axis] : own->size;
    own->is_dense &= is_empty || stride == own->size;
    *(stride < 0 ? &own->low : &own->high) += (akg_number)(size - 1) * stride * itemsize;
    if (port->role != AKG_ROOM) numbers[1 + axis] = size, numbers[1 + rank + axis] = (akg_number)stride * width;
    is_bad |= size < 0 || (__builtin_mul_overflow(own->size, size, &own->size) && !is_empty);
  }
  if (is_bad || own->size > (int64_t)1 << 62)
    return fail(call, "ValueError", "%s has shape \1%d -1, with a negative size or over 2**62 elements; correct it", port->name, place);
  if (own->size && !tensor->data) return fail(call, "ValueError", "%s has null data; allocate it", port->name);
  if (own->size && (uint64_t)own->address & (itemsize / width - 1))
    return fail(call, "ValueError", "%s is not aligned to %d bytes; copy it", port->name, itemsize / width);
  if (own->size && (own->low < 0 || own->high >> 63))
    return fail(call, "ValueError", "%s has strides that reach outside memory; correct them", port->name);
  if (port->role != AKG_INPUT && !own->is_dense)
    return fail(call, "ValueError", "%s has strides with gaps or in another order, but an output is dense and in C order; "
                "pass a contiguous tensor", port->name);
  if (port->role == AKG_ROOM) {
    own->room = (akg_own_room){note_shape, (void *)(intptr_t)own->address, &own->needed, itemsize, itemsize / width};
    *numbers = (intptr_t)own;
  }
  return OK;
}

/* Writing over the same element that was just read is safe; any other overlap is not. */
static int clobbers(const packed_call *call, const argument *out, const argument *other) {
  if (!out->size || !other->size || out->high <= other->low || other->high <= out->low) return 0;
  const akg_own_port *port = out->port, *others = other->port;
  return !call->signature->writes_in_place || port->code == DL_COMPLEX || port->code != others->code ||
         port->bits != others->bits || port->rank != others->rank || out->address != other->address || !other->is_dense ||
         memcmp(out->tensor->shape, other->tensor->shape, port->rank * sizeof(int64_t));
}

/* The start of a ROOM, in the result's shape. It keeps a tensor alive, but cannot a bare DLTensor. */
COLD static int view_of(const packed_call *call, const argument *own, const ffi_any *given, ffi_any *view) {
  int rank = own->port->rank;
  ffi_loan *loan = malloc(sizeof *loan + 2 * rank * sizeof(int64_t));
  if (!loan) return failed(call, OUT_OF_MEMORY);
  *loan = (ffi_loan){*own->tensor, NULL, free};
  loan->tensor.rank = rank, loan->tensor.shape = memcpy(loan + 1, own->axes, 2 * rank * sizeof(int64_t));
  loan->tensor.strides = loan->tensor.shape + rank;
  *view = (ffi_any){FFI_TENSOR};
  int is_object = given->type == FFI_TENSOR;
  int status = is_object ? FFI(TensorCreateUnsafeView)(given->pointer, &loan->tensor, &view->pointer)
                         : FFI(TensorFromDLPack)(loan, 0, 0, &view->pointer);
  if (is_object || status) free(loan);
  return status;
}

/* Returns the view of the one ROOM, or an Array of those of several. */
COLD static int give_views(const packed_call *call, const ffi_any *given, ffi_any *result) {
  ffi_any views[call->signature->count];
  int count = 0, status = FFI(TensorCreateUnsafeView) ? OK : lacks_ffi(call);
  for (int place = 0; place < call->signature->count && !status; place++)
    if (call->arguments[place].port->role == AKG_ROOM && !(status = view_of(call, call->arguments + place, given + place, views + count)))
      count++;
  if (!status && count == 1) return *result = *views, OK;
  void *array = NULL;
  status = status ?: FFI(FunctionGetGlobal)(&(ffi_bytes){"ffi.Array", 9}, &array) ?: FFI(FunctionCall)(array, views, count, result);
  if (array) FFI(ObjectDecRef)(array);
  while (count--) FFI(ObjectDecRef)(views[count].pointer);
  return status;
}

int akg_own_call_packed(const akg_own_signature *signature, const void *values, int32_t count, void *result) {
  const ffi_any *given = values;
  argument arguments[signature->count], *first = NULL;
  akg_number numbers[signature->numbers], *next = numbers;
  const packed_call call = {signature, arguments};
  if (count != signature->count)
    return fail(&call, "TypeError", "it takes %d arguments, but got %d; pass %s", signature->count, count, signature->usage);
  if (!signature->has_features()) return failed(&call, WRONG_CPU);
  int has_rooms = 0;
  for (int place = 0; place < count; place++) {
    const akg_own_port *port = signature->ports + place;
    argument *own = arguments + place;
    own->port = port, own->size = own->needed = 0;
    if (port->role < AKG_INPUT ? take_scalar(&call, port, given + place, next) : take_tensor(&call, own, given + place, next))
      return RAISED;
    /* A ROOM's other numbers are not inputs of the list, so they hold its result's axes. */
    own->axes = (int64_t *)(next + 1), next += 1 + 2 * port->rank, has_rooms |= port->role == AKG_ROOM;
    if (port->role < AKG_INPUT) continue;
    first = first ?: own;
    if (signature->is_cuda && own->tensor->device != first->tensor->device)
      return fail(&call, "ValueError", "%s is on GPU %d, but %s is on GPU %d; move them to one device", port->name,
                  own->tensor->device, first->port->name, first->tensor->device);
    for (argument *other = arguments; port->role != AKG_INPUT && other < own; other++)
      if (clobbers(&call, own, other))
        return fail(&call, "ValueError", "%s overlaps %s; give the output memory of its own", port->name, other->port->name);
  }
  next[0] = next[1] = 0, next[2] = (intptr_t)signature->entry;
  if (signature->is_cuda) {
    if (!FFI(EnvGetStream)) return lacks_ffi(&call);
    next[0] = first->tensor->device, next[1] = (intptr_t)FFI(EnvGetStream)(DL_CUDA, first->tensor->device);
  }
  int status = akg_own_launch(signature->list, numbers, NULL);
  return status ? failed(&call, status) : has_rooms ? give_views(&call, given, result) : OK;
}
