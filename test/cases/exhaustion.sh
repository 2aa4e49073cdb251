#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 5.10 6.12
# time-limit: 300
# full-time-limit: 7200
# Allocations and rdma-core calls that fail, and too few descriptors, locked pages and mappings.
. "$(dirname "$0")/lib/case.sh"

need_guest
# Root may lock any amount of memory.
exhaust() {
  as_user "$FORKVERBS_BUILD/test/faults/exhaustion_tests" "$@"
}

# Filling the usual 65,530 for each trial would be slow.
exhaust_mappings() {
  usual=$(sysctl -n vm.max_map_count)
  trap 'sysctl -qw vm.max_map_count="$usual"' EXIT
  sysctl -qw vm.max_map_count=600
  exhaust "$@"
}

step "rdma-core calls" exhaust -n "$(sized 7 1)" 'calls/*'
step "descriptors" exhaust -n "$(sized 5 1)" 'descriptors/[or]*'
step "locked memory" exhaust -n "$(sized 7 1)" 'locked-memory/[otr]*'
if [[ -n ${FORKVERBS_TEST_SANITIZED:-} ]]; then
  step "memory and mappings" skip "a sanitizer owns the allocator, and gives up when it cannot map"
else
  step "allocations" exhaust -n "$(sized 23 1)" 'allocations/*'
  # Without any memory a transfer waits, so these steps make none.
  step "heap" exhaust -n "$(sized 23 1)" heap/{discover,open,fork,close}/\*
  step "mappings" exhaust_mappings -n "$(sized 7 1)" 'mappings/[ofr]*'
fi
finish
