// SPDX-License-Identifier: BSD-2-Clause
#include <mpi.h>
#include <string.h>

#include "test/mpi/support.h"

// A child shares the window's pages while the neighbours write and read the parent's.
void test_one_sided(const struct job* job, size_t size) {
  const uint64_t before = next_round();
  const uint64_t round = next_round();
  const struct contents exposed = {job->in, size, seed_of(before, job->rank)};
  fill(job->in, size, exposed.seed);
  MPI_Win window;
  MPI_Win_create(job->in, (MPI_Aint)size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  const struct child child = fork_checker(&exposed, 1);

  MPI_Win_fence(0, window);
  MPI_Get(job->out, (int)size, MPI_BYTE, job->left, 0, (int)size, MPI_BYTE, window);
  MPI_Win_fence(0, window);
  check(job->out, size, seed_of(before, job->left), "MPI_Get");

  fill(job->out, size, seed_of(round, job->rank));
  MPI_Put(job->out, (int)size, MPI_BYTE, job->right, 0, (int)size, MPI_BYTE, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  join_checker(child);
  check(job->in, size, seed_of(round, job->left), "MPI_Put");
  MPI_Win_free(&window);
}

enum { ticket_cell, sum_cell, owner_cell, cell_count, turns = 10 };

// Returns the sum of the tickets that this rank drew.
static int64_t draw_tickets(MPI_Win window) {
  const int64_t one = 1;
  const int64_t three = 3;
  int64_t sum = 0;
  for (int turn = 0; turn < turns; ++turn) {
    int64_t ticket = -1;
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, ticket_cell, MPI_SUM, window);
    MPI_Accumulate(&three, 1, MPI_INT64_T, 0, sum_cell, 1, MPI_INT64_T, MPI_SUM, window);
    if (turn == turns / 2) join_checker(fork_checker(NULL, 0));
    MPI_Win_flush(0, window);
    sum += ticket;
  }
  return sum;
}

// Passive-target atomics on rank 0: each ticket is drawn once, and one rank wins the swap.
void test_atomics(const struct job* job) {
  int64_t* cells = (int64_t*)job->in;
  memset(cells, 0, cell_count * sizeof *cells);
  MPI_Win window;
  MPI_Win_create(cells, cell_count * sizeof *cells, sizeof *cells, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

  const int64_t nobody = 0;
  const int64_t me = job->rank + 1;
  int64_t previous = -1;
  MPI_Win_lock_all(0, window);
  const int64_t tickets = draw_tickets(window);
  MPI_Compare_and_swap(&me, &nobody, &previous, MPI_INT64_T, 0, owner_cell, window);
  MPI_Win_unlock_all(window);

  int64_t totals[] = {tickets, previous == nobody, previous == nobody ? me : 0};
  MPI_Allreduce(MPI_IN_PLACE, totals, 3, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  MPI_Win_free(&window);

  const int64_t drawn = (int64_t)turns * job->ranks;
  require(totals[0] == drawn * (drawn - 1) / 2, "MPI_Fetch_and_op lost or repeated a ticket");
  require(totals[1] == 1, "MPI_Compare_and_swap had %d winners", (int)totals[1]);
  if (job->rank != 0) return;
  require(cells[ticket_cell] == drawn && cells[sum_cell] == 3 * drawn && cells[owner_cell] == totals[2],
          "the atomics left wrong values");
}
