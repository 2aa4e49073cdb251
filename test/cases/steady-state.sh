#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# In steady state a message costs no allocation and no system call, and a busy endpoint still lets peers in.
# runs-on: 6.1
# full-runs-on: 6.12
# packets: 5000
. "$(dirname "$0")/lib/case.sh"

exec "$FORKVERBS_BUILD/fabtests/benchmarks/steady_state" -s "$FORKVERBS_TEST_ADDRESS" \
  tagged tagged-window inject unexpected 4k 64k 1m write read atomic thread-safe \
  msg msg-window msg-inject msg-write
