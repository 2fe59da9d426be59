/* An allocator that shows misuse. A block ends at a page that cannot be touched, follows a margin
 * that is checked when it is freed, starts as poison, and is never handed out again.
 * Preloaded, it serves the launcher's calls of malloc; and it is a memory handler for NumPy. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POISON = 0x5B, MARGIN = 64 };
#define ARENA ((size_t)1 << 38)
#define RESERVED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

void *__libc_malloc(size_t), __libc_free(void *);
static char *arena, *first_caller, *last_caller;
static size_t page;
static atomic_size_t used;

void guard_callers(char *first, char *last) {
  page = getpagesize(), arena = mmap(NULL, ARENA, PROT_NONE, RESERVED, -1, 0);
  if (arena == MAP_FAILED) abort();
  first_caller = first, last_caller = last;
}

static size_t room_for(size_t size) { return (sizeof size + MARGIN + size + page - 1) / page * page; }

/* The block's size is at the start of its first page. */
static size_t *header_of(char *block) { return (size_t *)((uintptr_t)(block - MARGIN - sizeof(size_t)) / page * page); }

static void *take(void *context, size_t size) {
  if (size > ARENA >> 8) return NULL;
  size_t room = room_for(size), at = atomic_fetch_add(&used, room + page) + page;
  if (at + room >= ARENA || mprotect(arena + at, room, PROT_READ | PROT_WRITE)) abort();
  *(size_t *)memset(arena + at, POISON, room) = size;
  return arena + at + room - size;
}

static void give_back(void *context, void *block, size_t unused) {
  if (!block) return;
  size_t *header = header_of(block);
  for (char *at = (char *)(header + 1); at < (char *)block; at++)
    if (*at != POISON) abort();
  mmap(header, room_for(*header), PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
}

static void *take_zeros(void *context, size_t count, size_t size) {
  void *block = take(context, count * size);
  return block ? memset(block, 0, count * size) : NULL;
}

static void *resize(void *context, void *old, size_t size) {
  void *block = take(context, size);
  if (!block || !old) return block;
  memcpy(block, old, size < *header_of(old) ? size : *header_of(old));
  return give_back(context, old, 0), block;
}

/* NumPy's PyDataMem_Handler. */
struct { char name[127]; uint8_t version; void *functions[5]; } guard_handler = {
    "guarded", 1, {NULL, take, take_zeros, resize, give_back}};

void *malloc(size_t size) {
  char *caller = __builtin_return_address(0);
  return first_caller <= caller && caller < last_caller ? take(NULL, size) : __libc_malloc(size);
}

void free(void *block) {
  if (arena && (size_t)((char *)block - arena) < ARENA) give_back(NULL, block, 0);
  else __libc_free(block);
}
