#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 6.12
# time-limit: 240
# full-time-limit: 3600
# Peers that are killed, that restart, that are slow, and that are not forkverbs.
. "$(dirname "$0")/lib/case.sh"

tests=$FORKVERBS_BUILD/test/faults/fault_tests
export FI_FORKVERBS_UNEXPECTED_LIMIT=262144

step "killed peers" "$tests" -j 6 'killed/*'
step "foreign peers" "$tests" bad/{foreign-callers,foreign-listeners,stale-bytes}
step "slow peers" env FI_FORKVERBS_PEER_TIMEOUT="$(sized 6 20)" "$tests" 'slow/*'
# What waits in malloc's thread cache would pass for growth. So would all-to-all, if it ran meanwhile:
# librdmacm's index grows by 8 KiB for each 1,024 connection IDs on the whole host.
GLIBC_TUNABLES=glibc.malloc.tcache_count=0 step "restarting peers" "$tests" 'restarts/*'
step "many peers" "$tests" all-to-all
finish
