#define _GNU_SOURCE
#include "launcher.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "workspace.h"

enum {
  INPUT, ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, MINIMUM, MAXIMUM, AND, OR, XOR, LESS, EQUAL, SELECT,
  TRUE_DIVIDE, TO_REAL, ADD_REAL, SUBTRACT_REAL, MULTIPLY_REAL, DIVIDE_REAL, FLOOR_DIVIDE_REAL,
  REMAINDER_REAL, LESS_REAL, EQUAL_REAL, HYPOT, CEIL, ORDER, POWER_REAL,
  REQUIRE, ALLOCATE, ASK, SCRATCH, CALLER, FILL, READ, LAUNCH, LAUNCH_FIRST, CALL, WORKSPACE,
};
enum { OK, DIVISION_BY_ZERO, OUT_OF_MEMORY, SCALAR_OVERFLOW = 6, NOT_CAPTURABLE = 15, CUDA_FAILED = 1000 };
/* A list with more numbers than these keeps them off the stack, which may be small. */
enum { NUMBERS_ON_STACK = 128, READS_AT_ONCE = 32 };

/* Then come the first value of each register, and the commands: each is its code, the register of
 * its result, a count, and that many registers. */
typedef struct {
  int64_t registers, most_operands, inputs, scalars, after_scalars, end;
} header;

int akg_cuda_status(int result) {
  return !result ? OK : result == AKG_CUDA_OUT_OF_MEMORY ? OUT_OF_MEMORY : CUDA_FAILED + result;
}

void *akg_own_huge_pages(void *start, int64_t bytes) {
  const uintptr_t huge = 2 << 20, skipped = -(uintptr_t)start % huge;
  if (start && bytes >= (int64_t)(2 * huge)) madvise((char *)start + skipped, (bytes - skipped) / huge * huge, MADV_HUGEPAGE);
  return start;
}

static double real(akg_number bits) {
  return (union { int64_t bits; double real; }){(int64_t)bits}.real;
}

/* The quotient rounded once: 64 bits of it by long division, and a last one for any rest. */
static double true_divide(akg_number a, akg_number b) {
  unsigned __int128 rest = a, divisor = b, quotient;
  if (a < 0) rest = -rest;
  if (b < 0) divisor = -divisor;
  int exponent = 0;
  for (quotient = rest / divisor, rest %= divisor; rest && !(quotient >> 64); exponent--) {
    quotient <<= 1, rest <<= 1;
    if (rest >= divisor) quotient++, rest -= divisor;
  }
  return ldexp((double)(quotient | (rest != 0)), exponent) * ((a < 0) != (b < 0) ? -1 : 1);
}

static double divide_reals(int64_t code, double x, double y) {
  if (code == DIVIDE_REAL) return x / y;
  double rest = fmod(x, y);
  int rounded_up = rest && (rest < 0) != (y < 0);
  if (code == REMAINDER_REAL) return !rest ? copysign(0, y) : rounded_up ? rest + y : rest;
  double whole = (x - rest) / y - rounded_up;
  return !whole ? copysign(0, x / y) : floor(whole) + (whole - floor(whole) > 0.5);
}

/* Has the sign of a - y, or is NaN. C would round the integer first, and Python does not. */
static double order(akg_number a, double y) {
  return (double)a != y ? (double)a - y : y >= 0x1p127 ? -1 : (double)(a - (akg_number)y);
}

static int compute(int64_t code, akg_number a, akg_number b, akg_number c, akg_number *result) {
  const akg_number highest = (akg_number)(~(unsigned __int128)0 >> 1);
  double x = real(a), y = real(b);
#define GIVE(value) return *result = (value), OK
#define GIVE_REAL(value) GIVE(akg_own_bits(value))
#define CHECKED(name, a, b) return __builtin_##name##_overflow(a, b, result) ? SCALAR_OVERFLOW : OK
  switch (code) {
    case ADD: CHECKED(add, a, b);
    case SUBTRACT: CHECKED(sub, a, b);
    case MULTIPLY:
      if (a == (int64_t)a && b == (int64_t)b) GIVE((akg_number)(int64_t)a * (int64_t)b);
      CHECKED(mul, a, b);
    case FLOOR_DIVIDE:
      if (!((a | b) >> 63) && b) GIVE((uint64_t)a / (uint64_t)b);
      if (b == -1) CHECKED(sub, 0, a);
      if (b) GIVE(a / b - (a % b && (a < 0) != (b < 0)));
      return DIVISION_BY_ZERO;
    case MINIMUM: GIVE(b < a ? b : a);
    case MAXIMUM: GIVE(a < b ? b : a);
    case AND: GIVE(a & b);
    case OR: GIVE(a | b);
    case XOR: GIVE(a ^ b);
    case LESS: GIVE(a < b);
    case EQUAL: GIVE(a == b);
    case SELECT: GIVE(a ? b : c);
    case TRUE_DIVIDE:
      if (b) GIVE_REAL(true_divide(a, b));
      return DIVISION_BY_ZERO;
    case TO_REAL: GIVE_REAL((double)a);
    case ADD_REAL: GIVE_REAL(x + y);
    case SUBTRACT_REAL: GIVE_REAL(x - y);
    case MULTIPLY_REAL: GIVE_REAL(x * y);
    case DIVIDE_REAL: case FLOOR_DIVIDE_REAL: case REMAINDER_REAL:
      if (y) GIVE_REAL(divide_reals(code, x, y));
      return DIVISION_BY_ZERO;
    case LESS_REAL: GIVE(x < y);
    case EQUAL_REAL: GIVE(x == y);
    case HYPOT: GIVE_REAL(hypot(x, y));
    case CEIL: GIVE(!(x > 0) ? 0 : x < 0x1p127 ? (akg_number)ceil(x) : highest);
    case ORDER: GIVE_REAL(order(a, y));
    case POWER_REAL:
      if (isfinite(pow(x, y)) || !isfinite(x)) GIVE_REAL(pow(x, y));
      return SCALAR_OVERFLOW;
    default: return *result = a, b ? OK : (int)c; /* REQUIRE */
  }
}

static int fill(const akg_queue *queue, int64_t address, int64_t count, int64_t size, int64_t bits) {
  if (!count) return OK;
  if (queue) return akg_cuda_status(akg_cuda_fill(queue, address, count, size, bits));
  char *start = memcpy((char *)address, &bits, size);
  if (size == 1 || !bits) return memset(start, (int)bits, count * size), OK;
  for (int64_t done = 1; done < count; done++) memcpy(start + done * size, start, size);
  return OK;
}

/* The operands are a function, the stack that it needs, its tasks, its threads and its frame. */
typedef struct {
  akg_caller *caller;
  int64_t code, *operands;
  int status;
} host_work;

static void work_on_host(void *argument) {
  host_work *work = argument;
  akg_kernel function = (akg_kernel)work->operands[0];
  int64_t stack = work->operands[1], tasks = work->operands[2], *frame = work->operands + 4;
  if (work->code != LAUNCH) work->status = function(frame, 0, tasks);
  else (work->caller->run ?: akg_run)(function, frame, stack > AKG_WORKER_STACK / 2 ? 1 : tasks);
}

/* The caller of the CALL that is under way, for the list that the export then runs. */
static _Thread_local const akg_caller *outer;

static int execute(akg_caller *caller, int64_t code, int64_t *operands, int64_t count, int64_t *result) {
  const akg_queue *queue = caller->queue;
  if (code == CALLER) return *result = (intptr_t)caller, OK;
  if (code == ASK) {
    akg_caller *maker = (akg_caller *)operands[count - 1];
    return maker->allocate(maker, operands, (count - 3) / 2, result);
  }
  if (code == ALLOCATE && caller->allocate) return caller->allocate(caller, operands, count / 2 - 1, result);
  if (code == ALLOCATE || code == SCRATCH) {
    if (code == SCRATCH && !operands[0]) return OK;
    if (queue) return akg_cuda_status(akg_cuda_scratch(queue, operands[0], result));
    void *made = caller->memory ? caller->memory->take(operands[0]) : akg_own_huge_pages(malloc(operands[0] ?: 1), operands[0]);
    return (*result = (intptr_t)made) ? OK : OUT_OF_MEMORY;
  }
  if (code == FILL) return fill(queue, operands[0], operands[1], operands[2], operands[3]);
  if (code == READ) return memcpy(result, (void *)operands[0], operands[1]), OK;
  if (caller->before_launch) caller->before_launch(caller);
  if (queue && code == LAUNCH) {
    operands[count] = operands[2];
    return akg_cuda_status(akg_cuda_launch(queue, (void *)operands[0], operands[3], operands + 4, count - 3));
  }
  host_work work = {caller, code, operands, OK};
  const akg_caller *before = queue ? outer : NULL;
  if (queue) outer = caller;
  int status = akg_own_stack(operands[1], work_on_host, &work) ? work.status : OUT_OF_MEMORY;
  if (queue) outer = before;
  return status;
}

static int is_own_memory(const akg_caller *caller, int64_t code) {
  return code == SCRATCH || (code == ALLOCATE && !caller->allocate);
}

/* An array's number is a constant, so it is known before the list runs. */
static int may_carve(const akg_caller *caller, const int64_t *at, const akg_number *registers) {
  return caller->carves && (at[0] == SCRATCH || (at[0] == ALLOCATE && registers[at[4]] >= caller->results));
}

int akg_refuse_capture(const akg_queue *queue, int status) {
  int64_t capture;
  return akg_cuda_status(akg_cuda_capture(queue, &capture)) ?: capture ? status : OK;
}

/* A graph cannot wait for the device. Refusing before the first command leaves nothing in it. */
static int check_capture(akg_caller *caller, const akg_number *registers, const int64_t *at, const int64_t *end) {
  int reads = 0, needs_to_know = 0;
  for (; at < end; at += 3 + at[2]) reads |= at[0] == READ, needs_to_know |= at[0] == WORKSPACE || may_carve(caller, at, registers);
  if (!reads && !needs_to_know) return OK;
  int status = akg_refuse_capture(caller->queue, NOT_CAPTURABLE);
  caller->is_eager = !status;
  return status == NOT_CAPTURABLE && !reads ? OK : status;
}

/* Does a READ, and those after it that only arithmetic comes before, with one wait. */
static int read_together(akg_caller *caller, akg_number *registers, const int64_t *first, const int64_t *end,
                         const int64_t **last) {
  akg_span spans[READS_AT_ONCE];
  int64_t results[READS_AT_ONCE], count = 0;
  for (const int64_t *at = first; at < end && count < READS_AT_ONCE; at += 3 + at[2]) {
    if (at[0] <= REQUIRE) continue;
    /* Registers are numbered in order, so a later one is not worked out yet. */
    if (at[0] != READ || at[3] >= first[1]) break;
    spans[count] = (akg_span){registers[at[3]], registers[at[4]]};
    results[count++] = at[1], *last = at;
  }
  char bytes[READS_AT_ONCE * sizeof(uint64_t)], *next = bytes;
  if (caller->before_launch) caller->before_launch(caller);
  int status = akg_cuda_status(akg_cuda_read(caller->queue, spans, count, bytes));
  for (int64_t index = 0; index < count && !status; next += spans[index++].bytes) {
    uint64_t bits = 0;
    memcpy(&bits, next, spans[index].bytes);
    registers[results[index]] = bits;
  }
  return status;
}

int akg_launch(const int64_t *list, akg_caller *caller) {
  const header *sizes = (const header *)list;
  const int64_t *start = (const int64_t *)(sizes + 1) + 2 * sizes->registers, *end = start + sizes->end;
  int64_t numbers = sizes->registers + sizes->most_operands / 2 + 1;
  akg_number few[NUMBERS_ON_STACK];
  akg_number *registers = numbers <= NUMBERS_ON_STACK ? few : malloc(numbers * sizeof *few);
  if (!registers) return OUT_OF_MEMORY;
  int64_t *operands = (int64_t *)(registers + sizes->registers);
  memcpy(registers, sizes + 1, sizes->registers * sizeof *few);
  memcpy(registers, caller->inputs, (sizes->inputs + caller->has_scalars * sizes->scalars) * sizeof *few);

  akg_float_state callers_floats = akg_own_ieee_defaults();
  int status = caller->queue && !caller->is_eager ? check_capture(caller, registers, start, end) : OK, holds_memory = 0;
  akg_workspace workspace = {0};
  const int64_t *last_read = NULL, *at = start + caller->has_scalars * sizes->after_scalars;
  for (; at < end && !status; at += 3 + at[2]) {
    int64_t code = at[0], count = at[2], result = 0;
#define OPERAND(place) (place < count ? registers[at[3 + place]] : 0)
    if (code <= REQUIRE) {
      status = compute(code, OPERAND(0), OPERAND(1), OPERAND(2), registers + at[1]);
    } else if (code == ALLOCATE && OPERAND(0) > INT64_MAX) {
      status = OUT_OF_MEMORY;
    } else if (caller->is_eager && may_carve(caller, at, registers) && (result = akg_workspace_carve(&workspace, caller->queue, OPERAND(0)))) {
      registers[at[1]] = result;
    } else if (code == WORKSPACE) {
      if (OPERAND(0)) status = akg_cuda_status(akg_workspace_reserve(&workspace, caller->queue, OPERAND(0), !caller->is_eager));
      registers[at[1]] = workspace.memory.address;
    } else if (code == READ && caller->queue) {
      if (!last_read || at > last_read) status = read_together(caller, registers, at, end, &last_read);
    } else if (code < LAUNCH || OPERAND(2)) {
      for (int64_t place = 0; place < count; place++) operands[place] = (int64_t)OPERAND(place);
      status = execute(caller, code, operands, count, &result);
      registers[at[1]] = (uint64_t)result;
      holds_memory |= is_own_memory(caller, code);
    }
  }
  akg_own_restore_floats(callers_floats);

  if (caller->queue) akg_workspace_release(&workspace, caller->queue);
  for (at = start; holds_memory && at < end; at += 3 + at[2]) {
    int64_t address = is_own_memory(caller, at[0]) ? (int64_t)registers[at[1]] : 0;
    if (!address || akg_workspace_holds(&workspace, address)) continue;
    if (caller->queue) akg_cuda_free(caller->queue, address);
    else if (caller->memory) caller->memory->give_back((void *)address, registers[at[3]]);
    else free((void *)address);
  }
  if (registers != few) free(registers);
  return status;
}

int akg_launch_on_gpu(const int64_t *list, const akg_number *inputs, const akg_queue *queue) {
  akg_caller caller = {.inputs = inputs, .queue = queue};
  if (outer) caller.is_eager = outer->is_eager, caller.carves = outer->carves;
  return akg_launch(list, &caller);
}
