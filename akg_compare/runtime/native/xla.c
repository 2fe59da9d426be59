/* The handlers of XLA's custom call. Each finds the call's plan, and has the launcher run it.
 *
 * A call's one attribute is a digest and then the text that it is planned from, so a program holds
 * nothing of the process that made it. `api/frameworks/xla_plans.py` plans it when XLA compiles or
 * loads it, and again only if its plan has had to make room. */
#include "dispatch.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launcher.h"
#include "xla.h"

enum { DIGEST = 64, BUCKETS = 256, PLANS_IN_A_BUCKET = 8, MESSAGE = 2048, CUDA_FAILED = 1000 };

typedef struct { int64_t bytes, dtype, rank, shape[]; } planned_buffer;

typedef struct plan {
  struct plan *next;
  char digest[DIGEST];
  /* The GPU's, or 0 for the CPU. */
  int64_t architecture;
  atomic_int users;
  /* What holds the rest: the commands, the buffers, and each status's message. */
  PyObject *owner;
  const int64_t *commands;
  /* Their count, and then a `planned_buffer` for each. */
  const int64_t *buffers;
  const char *messages;
} plan;

/* Each bucket has its latest plan first. */
static plan *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static PyObject *planner;

static plan **bucket_of(const char *digest) {
  uint64_t start;
  memcpy(&start, digest, sizeof start);
  return buckets + (start * 0x9E3779B97F4A7C15 >> 32) % BUCKETS;
}

static bool serves(const plan *each, const char *digest, int64_t architecture) {
  return each->architecture == architecture && !memcmp(each->digest, digest, DIGEST);
}

static plan *find(const char *digest, int64_t architecture) {
  pthread_mutex_lock(&lock);
  plan **first = bucket_of(digest), **at = first;
  while (*at && !serves(*at, digest, architecture)) at = &(*at)->next;
  plan *found = *at;
  if (found) *at = found->next, found->next = *first, *first = found, found->users += 1;
  pthread_mutex_unlock(&lock);
  return found;
}

/* Needs the GIL. It drops the plans that this replaces or pushes out, unless they are running. */
static void keep(plan *made) {
  plan *dropped = NULL, **first = bucket_of(made->digest);
  pthread_mutex_lock(&lock);
  made->next = *first, *first = made;
  int kept = 1;
  for (plan **at = &made->next, *each; (each = *at);)
    if (each->users || (kept < PLANS_IN_A_BUCKET && !serves(each, made->digest, made->architecture))) kept++, at = &each->next;
    else *at = each->next, each->next = dropped, dropped = each;
  pthread_mutex_unlock(&lock);
  for (plan *each; (each = dropped); free(each)) {
    dropped = each->next;
    Py_DECREF(each->owner);
  }
}

/* With no plan, `message` says why, unless planning was interrupted. */
static plan *make(const xla_string *call, int64_t architecture, char *message) {
  if (!Py_IsInitialized()) return NULL;
  /* XLA's threads flush denormals, and Python works out scalars. */
  akg_float_state floats = akg_own_ieee_defaults();
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *given = PyObject_CallFunction(planner, "y#L", call->start + DIGEST, (Py_ssize_t)call->length - DIGEST, (long long)architecture);
  plan *made = given && PyTuple_Check(given) ? malloc(sizeof *made) : NULL;
  if (made) {
#define FIELD(place) (void *)PyBytes_AsString(PyTuple_GetItem(given, place))
    *made = (plan){NULL, {0}, architecture, 1, Py_NewRef(given), FIELD(0), FIELD(1), FIELD(2)};
    memcpy(made->digest, call->start, DIGEST);
    keep(made);
  } else if (given && PyBytes_Check(given)) {
    snprintf(message, MESSAGE, "%s", PyBytes_AsString(given));
  }
  Py_XDECREF(given);
  PyErr_Clear();
  PyGILState_Release(gil);
  akg_own_restore_floats(floats);
  return made;
}

static void *fail(const xla_frame *frame, const char *message) {
  return frame->api->new_error(&(xla_error_request){sizeof(xla_error_request), NULL, message, XLA_UNKNOWN});
}

static void *fail_in_cuda(const xla_frame *frame, int result) {
  char message[MESSAGE];
  snprintf(message, MESSAGE, "TargetError: CUDA: %s; check the device with nvidia-smi", akg_cuda_explain(result));
  return fail(frame, message);
}

static const char DAMAGED[] = "FormatError: the program holds a call of akg-compare that is damaged; trace it again";
/* JAX does not check the operands of a jaxpr that is evaluated or rewritten. */
static const char RETYPED[] = "TraceError: a call of akg-compare has other dtypes or shapes than it was traced for; trace it again";

/* The list's inputs are a GPU's device and stream, then the operands and the results. */
static void *run(const xla_frame *frame, const plan *found, const akg_queue *queue) {
  int64_t operands = frame->operands.count, count = *found->buffers;
  if (operands + frame->results.count != count) return fail(frame, DAMAGED);
  const planned_buffer *planned = (const void *)(found->buffers + 1);
  akg_number inputs[2 + count], *end = inputs;
  if (queue) *end++ = queue->device, *end++ = queue->stream;
  for (int64_t place = 0; place < count; place++, planned = (const void *)(planned->shape + planned->rank)) {
    const xla_buffer *buffer = place < operands ? frame->operands.buffers[place] : frame->results.buffers[place - operands];
    bool is_same = buffer->dtype == planned->dtype && buffer->rank == planned->rank;
    for (int64_t axis = 0; is_same && axis < buffer->rank; axis++) is_same = buffer->shape[axis] == planned->shape[axis];
    if (!is_same) return fail(frame, RETYPED);
    if (!queue && place >= operands) akg_own_huge_pages(buffer->data, planned->bytes);
    *end++ = (intptr_t)buffer->data;
  }
  int status = akg_launch(found->commands, &(akg_caller){.inputs = inputs, .queue = queue, .carves = queue != NULL, .memory = &akg_pool});
  if (status >= CUDA_FAILED + AKG_NO_DRIVER) return fail_in_cuda(frame, status - CUDA_FAILED);
  const char *message = found->messages;
  for (int before = 0; before < status; before++) message += strlen(message) + 1;
  return status ? fail(frame, message) : NULL;
}

static void *handle(const xla_frame *frame, bool on_gpu) {
  if (frame->extension && frame->extension->type == XLA_METADATA) {
    /* Minor versions only add fields, but XLA refuses those that it finds too old or too new. */
    int minor = frame->api ? frame->api->version.minor : XLA_OLDEST_MINOR;
    frame->extension->metadata->version = (xla_version){sizeof(xla_version), NULL, XLA_MAJOR, minor};
    frame->extension->metadata->traits = 0;
    return NULL;
  }
  const xla_attributes *attributes = &frame->attributes;
  if (attributes->count != 1 || attributes->types[0] != XLA_STRING || attributes->values[0]->length < DIGEST) return fail(frame, DAMAGED);
  /* Before it runs there is no device, and the first GPU stands for all. */
  bool runs = frame->stage == XLA_EXECUTE;
  xla_device_request device = {sizeof device, NULL, frame->context};
  xla_stream_request stream = {sizeof stream, NULL, frame->context};
  void *error = on_gpu && runs ? frame->api->find_device(&device) ?: frame->api->find_stream(&stream) : NULL;
  if (error) return error;
  int64_t architecture = 0;
  int result = on_gpu ? akg_cuda_architecture(device.device, &architecture) : 0;
  if (result) return runs ? fail_in_cuda(frame, result) : NULL;

  char message[MESSAGE];
  *message = 0;
  plan *found = (runs ? find(attributes->values[0]->start, architecture) : NULL) ?: make(attributes->values[0], architecture, message);
  /* A call that cannot be planned may be in a branch that is never taken. */
  if (!found) return !*message ? fail(frame, "akg-compare was interrupted while it planned a call") : runs ? fail(frame, message) : NULL;
  if (runs) error = run(frame, found, on_gpu ? &(akg_queue){device.device, (intptr_t)stream.stream} : NULL);
  found->users--;
  return error;
}

static void *on_cpu(const xla_frame *frame) { return handle(frame, false); }
static void *on_cuda(const xla_frame *frame) { return handle(frame, true); }

/* xla_handlers(planner) */
PyObject *akg_py_xla_handlers(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  planner = Py_NewRef(args[0]);
  return Py_BuildValue("{sNsN}", "cpu", PyCapsule_New(on_cpu, NULL, NULL), "CUDA", PyCapsule_New(on_cuda, NULL, NULL));
}
