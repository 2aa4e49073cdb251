#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10+6.12
# full-runs-on: 6.12+6.1
# time-limit: 300
# Four forking Open MPI ranks, placed so that every ring neighbour is on the other host.
. "$(dirname "$0")/lib/mpi.sh"

forking_ranks forkverbs --mca plm_rsh_agent 'on-peer --rsh' --leave-session-attached \
  --host "localhost:2,$FORKVERBS_TEST_PEER_ADDRESS:2" --map-by node
