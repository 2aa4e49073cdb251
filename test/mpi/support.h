// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { largest_message = 4 << 20 };

struct job {
  int rank;
  int ranks;
  int left;
  int right;
  // Each holds the largest message. They live as long as the job, so registration caches keep them.
  unsigned char* out;
  unsigned char* in;
};

// Ends the whole job with a message, unless the condition holds.
void require(bool condition, const char* format, ...) __attribute__((format(printf, 2, 3)));

// Heap memory that shares its first and last pages with its neighbours, or private huge pages.
unsigned char* allocate_buffer(bool huge);

// Every rank computes the same seeds in the same order, so stale or foreign data always shows.
uint64_t next_round(void);
uint64_t seed_of(uint64_t round, int rank);

void fill(unsigned char* data, size_t size, uint64_t seed);
// Combines a pattern with what is there, as MPI_BXOR would.
void xor_pattern(unsigned char* data, size_t size, uint64_t seed);
void check(const unsigned char* data, size_t size, uint64_t seed, const char* what);

struct contents {
  unsigned char* data;
  size_t size;
  uint64_t seed;
};

struct child {
  pid_t pid;
  int release;
};

// Forks a child that checks its copy of the buffers at once, and again when it is joined. It then
// overwrites them, which its parent must never see.
struct child fork_checker(const struct contents* buffers, size_t count);
void join_checker(struct child child);
void call_system(void);

void test_exchange(const struct job* job, size_t size);
void test_probe(const struct job* job, size_t size);
void test_order(const struct job* job);
void test_cancel(const struct job* job);
void test_collectives(const struct job* job, size_t size);
void test_one_sided(const struct job* job, size_t size);
void test_atomics(const struct job* job);
