// SPDX-License-Identifier: BSD-2-Clause
#include <mpi.h>

#include "test/mpi/support.h"

static void broadcast(const struct job* job, size_t size) {
  const uint64_t round = next_round();
  const int root = (int)(round % (uint64_t)job->ranks);
  const struct contents contents = {job->out, size, seed_of(round, root)};
  fill(job->out, size, seed_of(round, job->rank));

  MPI_Request request;
  MPI_Ibcast(job->out, (int)size, MPI_BYTE, root, MPI_COMM_WORLD, &request);
  if (job->rank == root) join_checker(fork_checker(&contents, 1));
  if (job->left == root) call_system();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  check(job->out, size, contents.seed, "MPI_Ibcast");
}

static void reduce(const struct job* job, size_t size) {
  const uint64_t round = next_round();
  const size_t unit = size % sizeof(uint64_t) == 0 ? sizeof(uint64_t) : 1;
  fill(job->out, size, seed_of(round, job->rank));
  MPI_Allreduce(job->out, job->in, (int)(size / unit), unit == 1 ? MPI_UINT8_T : MPI_UINT64_T, MPI_BXOR,
                MPI_COMM_WORLD);
  // With every other rank's share taken out again, the first one's is left.
  for (int rank = 1; rank < job->ranks; ++rank) xor_pattern(job->in, size, seed_of(round, rank));
  check(job->in, size, seed_of(round, 0), "MPI_Allreduce");
}

static void gather(const struct job* job, size_t share) {
  const uint64_t round = next_round();
  fill(job->out, share, seed_of(round, job->rank));
  MPI_Allgather(job->out, (int)share, MPI_BYTE, job->in, (int)share, MPI_BYTE, MPI_COMM_WORLD);
  for (int from = 0; from < job->ranks; ++from) {
    check(job->in + (size_t)from * share, share, seed_of(round, from), "MPI_Allgather");
  }
}

static void all_to_all(const struct job* job, size_t share) {
  const uint64_t round = next_round();
  for (int to = 0; to < job->ranks; ++to) {
    fill(job->out + (size_t)to * share, share, seed_of(round, job->rank * job->ranks + to));
  }
  MPI_Alltoall(job->out, (int)share, MPI_BYTE, job->in, (int)share, MPI_BYTE, MPI_COMM_WORLD);
  for (int from = 0; from < job->ranks; ++from) {
    check(job->in + (size_t)from * share, share, seed_of(round, from * job->ranks + job->rank),
          "MPI_Alltoall");
  }
}

void test_collectives(const struct job* job, size_t size) {
  const size_t share = size < (size_t)job->ranks ? size : size / (size_t)job->ranks;
  broadcast(job, size);
  reduce(job, size);
  gather(job, share);
  all_to_all(job, share);
}
