// SPDX-License-Identifier: BSD-2-Clause
// With PICKY_OLD_KERNEL set, the kernel claims to be too old to copy pinned pages at a fork, and the driver
// allocates its queues itself, as mlx4, bnxt_re, hns, irdma, qedr and erdma do.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "test/quirks/picky.h"

// libibverbs exports it for drivers, and installs no header with it.
int ibv_dontfork_range(void* base, size_t size);

static int is_old_kernel(void) {
  return getenv("PICKY_OLD_KERNEL") != NULL;
}

int uname(struct utsname* name) {
  const int result = (int)syscall(SYS_uname, name);
  if (is_old_kernel()) memcpy(name->release, "5.4.0", sizeof "5.4.0");
  return result;
}

static int is_kept_from_children(const void* address) {
  FILE* mappings = fopen("/proc/self/smaps", "re");
  if (mappings == NULL) object("/proc is missing");
  char line[512];
  int holds_address = 0;
  int is_kept = 0;
  while (fgets(line, sizeof line, mappings) != NULL) {
    char* rest = NULL;
    const uintptr_t start = strtoul(line, &rest, 16);
    if (*rest == '-')
      holds_address = start <= (uintptr_t)address && (uintptr_t)address < strtoul(rest + 1, NULL, 16);
    if (holds_address && strncmp(line, "VmFlags:", 8) == 0) is_kept = strstr(line, " dc") != NULL;
  }
  fclose(mappings);
  return is_kept;
}

void allocate_own_queue(void) {
  if (!is_old_kernel()) return;
  const size_t size = 16 * (size_t)getpagesize();
  void* queue = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (queue == MAP_FAILED || ibv_dontfork_range(queue, size) != 0) object("a queue cannot be allocated");
  if (!is_kept_from_children(queue)) object("a fork would move this queue from under the NIC");
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  allocate_own_queue();
  return REAL(ibv_open_device)(device);
}
