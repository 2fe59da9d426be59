/* Keeps the pages of large results that were dropped, for later ones: the system takes longer to
 * clear a new page than a kernel takes to fill it.
 *
 * Only an owner's own `free` brings memory here, so nothing that is kept has a view. */
#include "dispatch.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "launcher.h"

enum {
  /* `malloc` reuses smaller blocks well enough. */
  SMALLEST = 4 << 20, HUGE_PAGE = 2 << 20, MOST_EXTENTS = 256,
  /* A block starts with its size, on a page of its own so that the data is aligned. */
  HEADER = 4096,
  /* MADV_FREE waits for a pause, since it slows the next write to each page. */
  TICK_MICROSECONDS = 100000, TICKS_UNTIL_LAZY = 2, TICKS_UNTIL_UNMAPPED = 50, TICKER_STACK = 1 << 20,
};

typedef struct {
  char *start;
  size_t size;
  int ticks;
} extent;

/* In order of address. Neighbours serve a request together, but are not merged: each has its age. */
static extent extents[MOST_EXTENTS];
static int count;
static size_t held, bound;
static bool is_ticking;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* Takes the first `size` bytes out of the neighbours that start with this extent. */
static char *carve(int index, size_t size) {
  extent *first = extents + index, *next = first;
  char *start = first->start;
  for (held -= size; size && size >= next->size; next++) size -= next->size;
  if (size) next->start += size, next->size -= size;
  memmove(first, next, (extents + count - next) * sizeof *next);
  count -= next - first;
  return start;
}

/* Unmaps the oldest memory until at most `kept` bytes are in at most `most` extents. */
static void trim(size_t kept, int most) {
  while (held > kept || count > most) {
    extent *oldest = extents;
    for (extent *each = extents; each < extents + count; each++)
      if (each->ticks >= oldest->ticks) oldest = each;
    size_t excess = count > most ? oldest->size : rounded(held - kept, getpagesize());
    if (excess < oldest->size) held -= excess, munmap(oldest->start + (oldest->size -= excess), excess);
    else excess = oldest->size, munmap(carve(oldest - extents, excess), excess);
  }
}

/* A thread that lasts while anything is held. It never touches Python. */
static void *tick(void *unused) {
  for (bool goes_on = true; goes_on; pthread_mutex_unlock(&lock)) {
    usleep(TICK_MICROSECONDS);
    pthread_mutex_lock(&lock);
    for (int index = count; index--;) {
      extent each = (extents[index].ticks++, extents[index]);
      if (each.ticks == TICKS_UNTIL_LAZY) madvise(each.start, each.size, MADV_FREE);
      if (each.ticks == TICKS_UNTIL_UNMAPPED) munmap(carve(index, each.size), each.size);
    }
    goes_on = is_ticking = count;
  }
  return NULL;
}

static char *map(size_t size) {
  char *start = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  size_t skipped = -(uintptr_t)start % HUGE_PAGE;
  if (skipped) munmap(start, skipped);
  munmap(start + skipped + size, HUGE_PAGE - skipped);
  madvise(start + skipped, size, MADV_HUGEPAGE);
  return start + skipped;
}

/* Extends held memory, or else unmaps it. A move that is not by whole huge pages splits them. */
static char *grow(char *start, size_t size, size_t wanted) {
  size_t whole = rounded(wanted, HUGE_PAGE);
  char *moved = (uintptr_t)start % HUGE_PAGE ? MAP_FAILED : mremap(start, size, whole, MREMAP_MAYMOVE);
  if (moved == MAP_FAILED) return munmap(start, size), NULL;
  if ((uintptr_t)moved % HUGE_PAGE) return munmap(moved, whole), NULL;
  if (whole > wanted) munmap(moved + wanted, whole - wanted);
  return moved;
}

/* Takes from the shortest run of neighbours that is long enough, or else extends the longest.
 * New pages replace as many held ones, so the pool never lifts the peak of its own blocks. */
static char *reuse(size_t size) {
  int best = 0;
  size_t found = 0;
  for (int first = 0, next = 0; first < count; first = next) {
    size_t run = 0;
    while (next < count && extents[next].start == extents[first].start + run) run += extents[next++].size;
    if (found < size ? run > found : run >= size && run < found) best = first, found = run;
  }
  if (found >= size) return carve(best, size);
  char *start = found ? grow(carve(best, found), found, size) : NULL;
  trim(held > size - found ? held - (size - found) : 0, MOST_EXTENTS);
  return start;
}

static size_t release(void) {
  pthread_mutex_lock(&lock);
  size_t released = held;
  trim(0, 0);
  return pthread_mutex_unlock(&lock), released;
}

static size_t *size_of(void *data) { return (size_t *)((char *)data - HEADER); }

static void *take(void *context, size_t bytes) {
  size_t size = rounded(HEADER + bytes, getpagesize());
  pthread_mutex_lock(&lock);
  char *start = reuse(size);
  pthread_mutex_unlock(&lock);
  if (!start && !(start = map(size)) && !(start = (release(), map(size)))) return NULL;
  return *(size_t *)start = size, start + HEADER;
}

static void give_back(void *context, void *data, size_t bytes) {
  if (!data) return;
  extent freed = {(char *)size_of(data), *size_of(data)};
  pthread_mutex_lock(&lock);
  int index = count++;
  for (; index && extents[index - 1].start > freed.start; index--) extents[index] = extents[index - 1];
  extents[index] = freed, held += freed.size;
  is_ticking = is_ticking || akg_own_thread(tick, NULL, TICKER_STACK);
  trim(is_ticking ? bound : 0, MOST_EXTENTS - 1);
  pthread_mutex_unlock(&lock);
}

static void *take_zeros(void *context, size_t items, size_t itemsize) {
  void *data = take(context, items * itemsize);
  return data ? memset(data, 0, items * itemsize) : NULL;
}

static void *resize(void *context, void *data, size_t bytes) {
  if (!data) return take(context, bytes);
  size_t old = *size_of(data), size = rounded(HEADER + bytes, getpagesize());
  /* This fails on a block that spans two of the system's mappings. */
  char *moved = mremap(size_of(data), old, size, MREMAP_MAYMOVE);
  if (moved != MAP_FAILED) return *(size_t *)moved = size, moved + HEADER;
  if (!(moved = take(context, bytes))) return NULL;
  memcpy(moved, data, (old < size ? old : size) - HEADER);
  return give_back(context, data, 0), moved;
}

/* A child would share held pages, and the first write to each would copy it. */
static void before_fork(void) { pthread_mutex_lock(&lock), trim(0, 0); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }
static void in_child(void) { is_ticking = false, pthread_mutex_unlock(&lock); }

static void start(void) {
  size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * getpagesize(), most = 4e9;
  struct rlimit space, data;
  getrlimit(RLIMIT_AS, &space), getrlimit(RLIMIT_DATA, &data);
  size_t limits[] = {space.rlim_cur, data.rlim_cur, akg_own_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup")};
  for (int index = 0; index < 3; index++)
    if (limits[index] && limits[index] < memory) memory = limits[index];
  unsigned long long megabytes;
  if (sscanf(getenv("AKG_COMPARE_POOL_MB") ?: "", "%llu", &megabytes) != 1) bound = memory / 8 < most ? memory / 8 : most;
  else if (__builtin_mul_overflow(megabytes, 1000000, &bound)) bound = SIZE_MAX;
  pthread_atfork(before_fork, in_parent, in_child);
}

static bool is_pooled(size_t bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  return bytes >= SMALLEST && (pthread_once(&once, start), bound);
}

void *akg_pool_take(int64_t bytes) { return is_pooled(bytes) ? take(NULL, bytes) : NULL; }

void akg_pool_give_back(void *data) { give_back(NULL, data, 0); }

static void *take_scratch(int64_t bytes) {
  return is_pooled(bytes) ? take(NULL, bytes) : akg_own_huge_pages(malloc(bytes ?: 1), bytes);
}

static void give_back_scratch(void *data, int64_t bytes) { is_pooled(bytes) ? akg_pool_give_back(data) : free(data); }

const akg_memory akg_pool = {take_scratch, give_back_scratch};

/* Makes the pool NumPy's allocator, unless the program has set its own. Returns the one to put back. */
static PyObject *lend_pool(void) {
  static PyDataMem_Handler handler = {"akg_compare", 1, {NULL, take, take_zeros, resize, give_back}};
  static PyObject *capsule;
  if (!capsule && !(capsule = PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
  PyObject *current = PyDataMem_GetHandler();
  Py_XDECREF(current);
  return current == PyDataMem_DefaultHandler ? PyDataMem_SetHandler(capsule) : NULL;
}

PyObject *akg_new_array(PyObject *dtype, int64_t bytes, int rank, const npy_intp *shape, const npy_intp *strides) {
  PyObject *usual = is_pooled(bytes) ? lend_pool() : NULL, *type, *value, *traceback;
  if (bytes >= SMALLEST && PyErr_Occurred()) return NULL;
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank, shape, strides, NULL, 0, NULL);
  if (!array) release();
  if (!usual) return array;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject *ours = PyDataMem_SetHandler(usual);
  if (ours || type) PyErr_Restore(type, value, traceback);
  if (!ours) Py_CLEAR(array);
  Py_XDECREF(ours); Py_DECREF(usual);
  return array;
}

/* empty(length, dtype) */
PyObject *akg_py_empty(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  npy_intp length = PyLong_AsSsize_t(args[0]);
  return PyErr_Occurred() ? NULL : akg_new_array(args[1], length * PyDataType_ELSIZE((PyArray_Descr *)args[1]), 1, &length, NULL);
}

/* release_pool() */
PyObject *akg_py_release_pool(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
  return PyLong_FromSize_t(release());
}
