// SPDX-License-Identifier: BSD-2-Clause
#include "test/mpi/support.h"

#include <errno.h>
#include <mpi.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static bool in_child;

void require(bool condition, const char* format, ...) {
  if (condition) return;
  char message[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "%s: %s\n", in_child ? "forked child" : "rank", message);
  if (!in_child) MPI_Abort(MPI_COMM_WORLD, 1);
  _exit(1);
}

unsigned char* allocate_buffer(bool huge) {
  if (huge) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB;
    void* pages = mmap(NULL, largest_message, PROT_READ | PROT_WRITE, flags, -1, 0);
    require(pages != MAP_FAILED, "no huge pages (see vm.nr_hugepages): %s", strerror(errno));
    return pages;
  }
  unsigned char* memory = malloc(largest_message);
  require(memory != NULL, "out of memory");
  return memory;
}

uint64_t next_round(void) {
  static uint64_t round;
  return ++round;
}

uint64_t seed_of(uint64_t round, int rank) {
  return (round << 20 | (uint64_t)rank) * 0x9e3779b97f4a7c15 >> 8;
}

static uint64_t pattern_word(uint64_t seed, size_t offset) {
  return (seed + offset) * 0xbf58476d1ce4e5b9;
}

static unsigned char pattern_byte(uint64_t seed, size_t offset) {
  return (unsigned char)(pattern_word(seed, offset) >> 56);
}

void xor_pattern(unsigned char* data, size_t size, uint64_t seed) {
  size_t offset = 0;
  for (uint64_t word; offset + sizeof word <= size; offset += sizeof word) {
    memcpy(&word, data + offset, sizeof word);
    word ^= pattern_word(seed, offset);
    memcpy(data + offset, &word, sizeof word);
  }
  for (; offset < size; ++offset) data[offset] ^= pattern_byte(seed, offset);
}

void fill(unsigned char* data, size_t size, uint64_t seed) {
  memset(data, 0, size);
  xor_pattern(data, size, seed);
}

static size_t first_difference(const unsigned char* data, size_t size, uint64_t seed) {
  size_t offset = 0;
  for (uint64_t word; offset + sizeof word <= size; offset += sizeof word) {
    memcpy(&word, data + offset, sizeof word);
    if (word != pattern_word(seed, offset)) return offset;
  }
  while (offset < size && data[offset] == pattern_byte(seed, offset)) ++offset;
  return offset;
}

void check(const unsigned char* data, size_t size, uint64_t seed, const char* what) {
  const size_t offset = first_difference(data, size, seed);
  require(offset == size, "%s: wrong data at byte %zu of %zu", what, offset, size);
}

static void check_all(const struct contents* buffers, size_t count, const char* what) {
  for (size_t i = 0; i < count; ++i) check(buffers[i].data, buffers[i].size, buffers[i].seed, what);
}

struct child fork_checker(const struct contents* buffers, size_t count) {
  int ends[2];
  require(pipe(ends) == 0, "pipe: %s", strerror(errno));
  fflush(NULL);
  const pid_t pid = fork();
  require(pid >= 0, "fork: %s", strerror(errno));
  if (pid > 0) {
    close(ends[0]);
    return (struct child){pid, ends[1]};
  }

  in_child = true;
  close(ends[1]);
  check_all(buffers, count, "memory just after the fork");
  char signal = 0;
  require(read(ends[0], &signal, 1) == 1, "its parent has gone");
  check_all(buffers, count, "memory after the parent went on");
  for (size_t i = 0; i < count; ++i) memset(buffers[i].data, 0xdd, buffers[i].size);
  _exit(0);
}

void join_checker(struct child child) {
  // If the child has already died, its status says more than SIGPIPE would.
  int status = 0;
  if (waitpid(child.pid, &status, WNOHANG) == 0) {
    require(write(child.release, "!", 1) == 1, "write: %s", strerror(errno));
    require(waitpid(child.pid, &status, 0) == child.pid, "waitpid: %s", strerror(errno));
  }
  close(child.release);
  require(!WIFSIGNALED(status), "its child crashed: %s", strsignal(WTERMSIG(status)));
  require(WEXITSTATUS(status) == 0, "its child failed");
}

void call_system(void) {
  const int status = system("exit 7");
  require(WIFEXITED(status) && WEXITSTATUS(status) == 7, "system() returned %#x", (unsigned)status);
}
