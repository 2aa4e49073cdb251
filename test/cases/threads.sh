#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: 6.12
# time-limit: 300
# The tests that use threads, gathered for scripts/sanitize. Other cases run them too.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

for program in discovery memory msg rdm; do
  step "$program" "$FORKVERBS_BUILD/test/device/${program}_tests" --gtest_filter='*Thread*:*Automatic*' --gtest_brief=1
done
FI_FORKVERBS_SHM=1 step "rdm, over shared memory" "$FORKVERBS_BUILD/test/device/rdm_tests" \
  --gtest_filter='*Thread*:*Automatic*' --gtest_brief=1
# TSan lets the child of a threaded process start no thread, and the cache needs one.
export FI_MR_CACHE_MONITOR=disabled
for type in msg rdm; do run_suite forkverbs $type -t 'thread/*'; done
FI_FORKVERBS_SHM=1 run_suite forkverbs rdm -t 'thread/*'
finish
