#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1 7.3
# full-runs-on: 6.12
# time-limit: 300
# Native RDM endpoints, and the queues, counters and address vectors around them.
# Not on 5.10, where a test that fills a receive queue from the receiver's own thread never ends.
. "$(dirname "$0")/lib/case.sh"

program=$FORKVERBS_BUILD/test/device/rdm_tests
need "$program"
status=0
"$program" --gtest_filter='-LowLockedMemory.*:SmallUnexpectedLimit.*:ShortCloseTimeout.*:RemoveCleanup.*:HundredsOfPeers.*:LowEagerLimit.*' || status=1
FI_FORKVERBS_CLOSE_TIMEOUT=1 "$program" --gtest_filter='ShortCloseTimeout.*' || status=1
FI_FORKVERBS_CLOSE_TIMEOUT=1 FI_FORKVERBS_UNEXPECTED_LIMIT=65536 \
  "$program" --gtest_filter='SmallUnexpectedLimit.*' || status=1
FI_AV_REMOVE_CLEANUP=1 "$program" --gtest_filter='RemoveCleanup.*' || status=1
FI_FORKVERBS_EAGER_LIMIT=16K "$program" --gtest_filter='LowEagerLimit.*' || status=1
FI_MR_CACHE_MAX_COUNT=0 "$program" --gtest_filter='Arguments.MemoryThatIsNotThere' || status=1
FI_FORKVERBS_INLINE_SIZE=0 "$program" --gtest_filter='Messages.EverySmallSize:Messages.Empty*' || status=1
exit "$status"
