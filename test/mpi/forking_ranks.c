// SPDX-License-Identifier: BSD-2-Clause
// Checked MPI traffic, from 1 byte to 4 MiB, while the ranks call fork() and system().
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "test/mpi/support.h"

static const char usage[] =
    "Usage: mpirun -n RANKS forking_ranks [OPTION...]\n"
    "  --huge-pages   keep the buffers in private huge pages\n"
    "  --one-sided    add put, get and atomics\n"
    "  --every-size   use every power of two and its neighbours, instead of a few sizes\n";

struct options {
  bool huge_pages;
  bool one_sided;
  bool every_size;
};

static bool parse(char** arguments, struct options* options) {
  for (; *arguments != NULL; ++arguments) {
    if (strcmp(*arguments, "--huge-pages") == 0) {
      options->huge_pages = true;
    } else if (strcmp(*arguments, "--one-sided") == 0) {
      options->one_sided = true;
    } else if (strcmp(*arguments, "--every-size") == 0) {
      options->every_size = true;
    } else {
      return false;
    }
  }
  return true;
}

static void test_size(const struct job* job, const struct options* options, size_t size) {
  const double start = MPI_Wtime();
  test_exchange(job, size);
  test_probe(job, size);
  test_collectives(job, size);
  if (options->one_sided) test_one_sided(job, size);
  if (job->rank == 0) printf("%8zu bytes: ok (%.1f s)\n", size, MPI_Wtime() - start);
}

static void test_sizes(const struct job* job, const struct options* options) {
  if (!options->every_size) {
    static const size_t sizes[] = {1, 1001, 12000, 200000, largest_message};
    for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; ++i) test_size(job, options, sizes[i]);
    return;
  }
  for (size_t size = 1; size <= largest_message; size *= 2) {
    if (size > 4) test_size(job, options, size - 1);
    test_size(job, options, size);
    if (size > 1 && size < largest_message) test_size(job, options, size + 1);
  }
}

int main(int argc, char** argv) {
  struct options options = {false, false, false};
  if (!parse(argv + 1, &options)) {
    fputs(usage, stderr);
    return 2;
  }
  setvbuf(stdout, NULL, _IOLBF, 0);

  struct job job;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &job.ranks);
  require(job.ranks >= 2, "this test needs two ranks or more");
  job.left = (job.rank + job.ranks - 1) % job.ranks;
  job.right = (job.rank + 1) % job.ranks;
  job.out = allocate_buffer(options.huge_pages);
  job.in = allocate_buffer(options.huge_pages);

  test_sizes(&job, &options);
  test_order(&job);
  test_cancel(&job);
  if (options.one_sided) test_atomics(&job);

  MPI_Finalize();
  if (job.rank == 0) printf("all %d ranks passed\n", job.ranks);
  return 0;
}
