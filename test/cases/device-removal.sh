#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 6.12
# own-boot: yes
# The device is removed under every kind of transfer.
. "$(dirname "$0")/lib/case.sh"

need_guest
add-rxe 1 198.51.100.1/24
# Soft-RoCE cannot detach a process, so the removal does not return until they have all gone.
FORKVERBS_TEST_ADDRESS=198.51.100.1 "$FORKVERBS_BUILD/test/faults/fault_tests" -t 60 \
  -c 'rdma link delete rxe1 >/dev/null 2>&1 &' "$(sized 'removed/*/parent' 'removed/*')"
