#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10 6.12
# full-runs-on: 6.1
# time-limit: 300
# Native RDM endpoints, and the queues, counters and address vectors around them.
. "$(dirname "$0")/lib/case.sh"

program=$FORKVERBS_BUILD/test/device/rdm_tests
need "$program"
status=0
"$program" --gtest_filter='-LowLockedMemory.*:SmallUnexpectedLimit.*' || status=1
FI_FORKVERBS_UNEXPECTED_LIMIT=65536 "$program" --gtest_filter='SmallUnexpectedLimit.*' || status=1
exit "$status"
