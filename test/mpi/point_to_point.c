// SPDX-License-Identifier: BSD-2-Clause
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "test/mpi/support.h"

enum { exchange_tag = 1, probe_tag, claim_tag, cancel_tag, first_order_tag };

static void require_status(const MPI_Status* status, int source, int tag, size_t size, const char* what) {
  int count = 0;
  MPI_Get_count(status, MPI_BYTE, &count);
  require(status->MPI_SOURCE == source && status->MPI_TAG == tag && (size_t)count == size,
          "%s: %d bytes from %d with tag %d, instead of %zu from %d with tag %d", what, count,
          status->MPI_SOURCE, status->MPI_TAG, size, source, tag);
}

static uint64_t start_exchange(const struct job* job, size_t size, MPI_Request requests[2]) {
  const uint64_t round = next_round();
  fill(job->out, size, seed_of(round, job->rank));
  MPI_Irecv(job->in, (int)size, MPI_BYTE, job->left, exchange_tag, MPI_COMM_WORLD, &requests[0]);
  MPI_Isend(job->out, (int)size, MPI_BYTE, job->right, exchange_tag, MPI_COMM_WORLD, &requests[1]);
  return round;
}

static void end_exchange(const struct job* job, size_t size, MPI_Request requests[2], uint64_t round) {
  MPI_Status statuses[2];
  MPI_Waitall(2, requests, statuses);
  require_status(&statuses[0], job->left, exchange_tag, size, "exchange");
  check(job->in, size, seed_of(round, job->left), "received message");
}

// A ring exchange, twice. One child shares the buffers while the parent rewrites and resends them,
// and another is forked and ends with the transfers under way.
void test_exchange(const struct job* job, size_t size) {
  MPI_Request requests[2];
  const uint64_t first = start_exchange(job, size, requests);
  end_exchange(job, size, requests, first);
  const struct contents settled[] = {{job->out, size, seed_of(first, job->rank)},
                                     {job->in, size, seed_of(first, job->left)}};
  const struct child lasting = fork_checker(settled, 2);

  const uint64_t second = start_exchange(job, size, requests);
  const struct contents in_flight = {job->out, size, seed_of(second, job->rank)};
  if (job->rank % 2 == 0) {
    join_checker(fork_checker(&in_flight, 1));
  } else {
    call_system();
  }
  end_exchange(job, size, requests, second);

  join_checker(lasting);
  check(job->out, size, in_flight.seed, "send buffer after the children's writes");
  check(job->in, size, seed_of(second, job->left), "receive buffer after the children's writes");
}

// Unexpected messages: one is probed and one claimed. The claim must outlast a fork.
void test_probe(const struct job* job, size_t size) {
  const uint64_t round = next_round();
  const struct contents sent = {job->out, size, seed_of(round, job->rank)};
  fill(job->out, size, sent.seed);
  MPI_Request sends[2];
  MPI_Issend(job->out, (int)size, MPI_BYTE, job->right, probe_tag, MPI_COMM_WORLD, &sends[0]);
  // Not synchronous: Open MPI 4.1's MPI_Mrecv never acknowledges such a send, on any provider.
  MPI_Isend(job->out, (int)size, MPI_BYTE, job->right, claim_tag, MPI_COMM_WORLD, &sends[1]);

  MPI_Status status;
  MPI_Message claimed;
  MPI_Mprobe(job->left, claim_tag, MPI_COMM_WORLD, &claimed, &status);
  require_status(&status, job->left, claim_tag, size, "MPI_Mprobe");
  int found = 0;
  MPI_Iprobe(job->left, claim_tag, MPI_COMM_WORLD, &found, &status);
  require(!found, "a claimed message can still be probed");
  MPI_Probe(MPI_ANY_SOURCE, probe_tag, MPI_COMM_WORLD, &status);
  require_status(&status, job->left, probe_tag, size, "MPI_Probe");

  if (round % (uint64_t)job->ranks == (uint64_t)job->rank) join_checker(fork_checker(&sent, 1));

  MPI_Recv(job->in, (int)size, MPI_BYTE, job->left, probe_tag, MPI_COMM_WORLD, &status);
  check(job->in, size, seed_of(round, job->left), "probed message");
  memset(job->in, 0, size);
  MPI_Mrecv(job->in, (int)size, MPI_BYTE, &claimed, &status);
  check(job->in, size, seed_of(round, job->left), "claimed message");
  MPI_Status statuses[2];
  MPI_Waitall(2, sends, statuses);
  MPI_Barrier(MPI_COMM_WORLD);
}

// Small messages must not overtake large ones, whichever protocol carries each.
void test_order(const struct job* job) {
  enum { count = 24, slot = largest_message / count };
  static const size_t sizes[] = {100000, 0, 9000, 1, 20000, 300};
  const size_t kinds = sizeof sizes / sizeof sizes[0];
  const uint64_t round = next_round();
  MPI_Request sends[count];
  MPI_Status statuses[count];
  for (size_t i = 0; i < count; ++i) {
    unsigned char* data = job->out + i * slot;
    fill(data, sizes[i % kinds], seed_of(round, job->rank) + i);
    MPI_Isend(data, (int)sizes[i % kinds], MPI_BYTE, job->right, first_order_tag + (int)i, MPI_COMM_WORLD,
              &sends[i]);
  }
  for (size_t i = 0; i < count; ++i) {
    MPI_Recv(job->in, slot, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &statuses[i]);
    require_status(&statuses[i], job->left, first_order_tag + (int)i, sizes[i % kinds], "order");
    check(job->in, sizes[i % kinds], seed_of(round, job->left) + i, "ordered message");
  }
  MPI_Waitall(count, sends, statuses);
  MPI_Barrier(MPI_COMM_WORLD);
}

// A receive that is cancelled after a fork takes nothing from the one that follows it.
void test_cancel(const struct job* job) {
  enum { size = 64 };
  const uint64_t round = next_round();
  const struct contents untouched = {job->in, size, seed_of(round, job->ranks)};
  fill(job->in, size, untouched.seed);
  MPI_Request request;
  MPI_Irecv(job->in, size, MPI_BYTE, job->left, cancel_tag, MPI_COMM_WORLD, &request);
  join_checker(fork_checker(&untouched, 1));

  MPI_Status status;
  int cancelled = 0;
  MPI_Cancel(&request);
  MPI_Wait(&request, &status);
  MPI_Test_cancelled(&status, &cancelled);
  require(cancelled, "an unmatched receive was not cancelled");
  MPI_Barrier(MPI_COMM_WORLD);

  fill(job->out, size, seed_of(round, job->rank));
  MPI_Sendrecv(job->out, size, MPI_BYTE, job->right, cancel_tag, job->in + size, size, MPI_BYTE, job->left,
               cancel_tag, MPI_COMM_WORLD, &status);
  check(job->in + size, size, seed_of(round, job->left), "message after a cancel");
  check(job->in, size, untouched.seed, "cancelled receive's buffer");
}
