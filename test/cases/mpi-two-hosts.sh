#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10+6.12
# full-runs-on: 6.12+6.1
# time-limit: 300
# Four forking Open MPI ranks, placed so that every ring neighbour is on the other host.
. "$(dirname "$0")/lib/mpi.sh"

two_on_each_host() {
  forking_ranks forkverbs --mca plm_rsh_agent 'on-peer --rsh' --leave-session-attached \
    --host "localhost:2,$FORKVERBS_TEST_PEER_ADDRESS:2" --map-by node "$@"
}

# Each rank has one neighbour on its own host.
mixed() {
  FI_FORKVERBS_SHM=1 two_on_each_host -x FI_FORKVERBS_SHM -x FI_LOG_LEVEL=info -x FI_LOG_SUBSYS=ep_ctrl |
    tee "$TMPDIR/mixed.log"
  (($(grep -c 'through shared memory' "$TMPDIR/mixed.log") == ranks)) || fail "not every local pair shared memory"
}

step "over the NIC alone" two_on_each_host
step "local and remote peers mixed" mixed
finish
