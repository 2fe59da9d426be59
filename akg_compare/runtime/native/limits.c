/* What the machine allows a thread and a process: stack, cores and memory. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "runner.h"

/* For the callee's spills, the dynamic linker and a signal handler. */
enum { STACK_MARGIN = 1 << 16, ANY_FUNCTIONS_STACK = 1 << 11 };

static _Thread_local char *stack_low, *stack_high;
static _Thread_local struct { void (*function)(void *), *argument; } pending;

static void run_pending(void) { pending.function(pending.argument); }

static int on_new_stack(int64_t bytes) {
  ucontext_t here, there;
  getcontext(&there);
  there.uc_stack = (stack_t){.ss_sp = malloc(bytes), .ss_size = bytes}, there.uc_link = &here;
  char *stack = there.uc_stack.ss_sp;
  if (!stack) return 0;
  makecontext(&there, run_pending, 0);
  swapcontext(&here, &there);
  return free(stack), 1;
}

int akg_own_stack(int64_t bytes, void (*function)(void *), void *argument) {
  if (bytes <= ANY_FUNCTIONS_STACK) return function(argument), 1;
  pthread_attr_t thread;
  if (!stack_high && !pthread_getattr_np(pthread_self(), &thread)) {
    size_t size;
    pthread_attr_getstack(&thread, (void **)&stack_low, &size);
    pthread_attr_destroy(&thread);
    stack_high = stack_low + size;
  }
  /* A coroutine's stack lies elsewhere, and its size is not known. */
  char *top = __builtin_frame_address(0);
  if (top < stack_high && top - stack_low > bytes + STACK_MARGIN) return function(argument), 1;
  pending.function = function, pending.argument = argument;
  return on_new_stack(bytes + STACK_MARGIN);
}

static long number_in(const char *folder, const char *file, const char *format) {
  char *path;
  long number = 0;
  if (asprintf(&path, "%s/%s", folder, file) < 0) return 0;
  FILE *opened = fopen(path, "re");
  if (opened && fscanf(opened, format, &number) != 1) number = 0;
  if (opened) fclose(opened);
  return free(path), number;
}

static long cores_in(const char *folder) {
  long quota = number_in(folder, "cpu.max", "%ld") ?: number_in(folder, "cpu.cfs_quota_us", "%ld");
  long period = number_in(folder, "cpu.max", "%*s %ld") ?: number_in(folder, "cpu.cfs_period_us", "%ld");
  return quota > 0 && period > 0 ? (quota + period - 1) / period : 0;
}

static long bytes_in(const char *folder) {
  long most = number_in(folder, "memory.max", "%ld") ?: number_in(folder, "memory.limit_in_bytes", "%ld");
  long throttled = number_in(folder, "memory.high", "%ld");
  return throttled && (!most || throttled < most) ? throttled : most;
}

/* A group's limit binds all below it. In a container the mount may be of a group partway down, and
 * the folders that are then missing count for nothing. */
static long least_above(char *folder, size_t mount, long limit_in(const char *), long least) {
  for (;; *strrchr(folder, '/') = 0) {
    long limit = limit_in(folder);
    if (limit && (!least || limit < least)) least = limit;
    if (strlen(folder) <= mount) return least;
  }
}

static long least_limit(const char *groups, const char *root, const char *controller, long limit_in(const char *)) {
  char line[4096], *folder;
  long least = 0;
  FILE *listed = fopen(groups, "re");
  while (listed && fgets(line, sizeof line, listed)) {
    /* A line is `number:controllers:path`, with no controllers in version 2. */
    char *rest = line, *controllers = (strsep(&rest, ":"), strsep(&rest, ":")), *name;
    if (!rest) continue;
    const char *mount = *controllers ? NULL : "";
    while ((name = strsep(&controllers, ",")))
      if (!strcmp(name, controller + 1)) mount = controller;
    if (!mount || asprintf(&folder, "%s%s%s", root, mount, strsep(&rest, "\n")) < 0) continue;
    least = least_above(folder, strlen(root) + strlen(mount), limit_in, least);
    free(folder);
  }
  if (listed) fclose(listed);
  return least;
}

long akg_own_quota(const char *groups, const char *root) { return least_limit(groups, root, "/cpu", cores_in); }

long akg_own_memory_limit(const char *groups, const char *root) { return least_limit(groups, root, "/memory", bytes_in); }
