#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 400
# Shared memory beside a NIC, on the ConnectX model.
# shellcheck source=test/cases/lib/rdm.sh
. "$(dirname "$0")/lib/rdm.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

export FI_FORKVERBS_SHM=1 rdm_tests

count_on_model rdm_tests_but 'NicAlone.*:SharedMemoryAlone.*'
count_on_model FORKVERBS_TEST_MIXED=1 "$rdm_tests" \
  --gtest_filter='Churn.*:ManyPeers.*:Matching.*:Atomics.*:Rma.*:Waiting.*:Connections.*Connects*'
count_on_model fork_suite rdm
step "killed peers" on_model "$FORKVERBS_BUILD/test/faults/fault_tests" -j 6 'killed/*'
step "failed allocations" on_model "$FORKVERBS_BUILD/test/faults/exhaustion_tests" allocations/connect/rdm
finish
