#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1 7.3
# full-runs-on: 6.12
# time-limit: 300
# packets: 50000
# Native RDM endpoints, and the queues, counters and address vectors around them.
# Not on 5.10, where a test that fills a receive queue from the receiver's own thread never ends.
# shellcheck source=test/cases/lib/rdm.sh
. "$(dirname "$0")/lib/rdm.sh"

status=0
rdm_tests_but "$need_shared_memory" || status=1
FI_MR_CACHE_MAX_COUNT=0 "$rdm_tests" --gtest_filter='Arguments.MemoryThatIsNotThere' || status=1
FI_FORKVERBS_INLINE_SIZE=0 "$rdm_tests" --gtest_filter='Messages.EverySmallSize:Messages.Empty*' || status=1
exit "$status"
