#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10 6.12
# full-runs-on: 6.1 7.3
# time-limit: 240
# The registration cache, the memory settings and the limits, through the public API.
. "$(dirname "$0")/lib/case.sh"

need_guest
need "$FORKVERBS_BUILD/test/device/memory_tests"
# One test takes every mapping that it may have.
usual=$(</proc/sys/vm/max_map_count)
trap 'echo "$usual" >/proc/sys/vm/max_map_count' EXIT
echo 1000 >/proc/sys/vm/max_map_count
# Soft-RoCE in 5.10 answers a bad key with silence, and the retries take a quarter of a minute.
if [[ $(uname -r) == 5.10.* ]]; then filter=$(sized '-*ClosedRemoteKey*' '*'); fi
"$FORKVERBS_BUILD/test/device/memory_tests" --gtest_filter="${filter:-*}"
