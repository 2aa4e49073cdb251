#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 200
# What real networks ask of a connection, on the ConnectX model.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "$0")/lib/case.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

need "$FORKVERBS_BUILD"/test/device/{rdm,msg}_tests "$FORKVERBS_BUILD/fabtests/fork/fi_forkverbs_fork"

# passes rdm|msg FILTER
passes() {
  "$FORKVERBS_BUILD/test/device/$1_tests" --gtest_brief=1 --gtest_filter="$2" |
    tr -d '[]' | awk '{ print } /^  PASSED   [1-9]/ { ran = 1 } END { exit !ran }'
}

# saw COUNT PATTERN
saw() {
  (($(traced "$2") == $1)) || fail "the trace has $(traced "$2") lines, not $1, that match: $2"
}

rdm_talks() {
  passes rdm 'Networks.ACaller*'
  saw 1 '^accept'
}

msg_talks() {
  passes msg '*AnEmptyMessage*/Safe'
}

both_talk() {
  rdm_talks
  msg_talks
}

without_ip() {
  FORKVERBS_TEST_ADDRESS='' rdm_talks
  fork_suite rdm -t new/four-children -t inherit/endpoint
}

probe_reuses_the_path() {
  passes rdm 'Networks.ConnectingWaits*'
  (($(traced '^rejected') > 0)) || fail "no probe was sent"
  saw 1 '^path-query'
}

options_are_negotiated() {
  both_talk
  saw 4 '^(connect|accept) .* ece-vendor=0x[1-9a-f].* ece=0x[1-9a-f]'
}

# class_is TYPE_OF_SERVICE TEST
class_is() {
  passes rdm "Networks.$2"
  saw 1 "^path-query .* tos=$1\$"
}

many_busy_peers() {
  ulimit -n 8192
  LD_PRELOAD="$FORKVERBS_BUILD/test/quirks/.libs/picky_driver.so $LD_PRELOAD" passes rdm 'HundredsOfPeers.*'
  expect_no_errors
}

step "InfiniBand with no IP address" on_model CONNECTX_LINK=infiniband without_ip
step "a bond fails over under an MSG listener" on_model CONNECTX_INJECT=listen:addr-change msg_talks
step "a bond fails over under an MSG connection" on_model CONNECTX_INJECT=accept:addr-change msg_talks
step "a bond fails over under an RDM connection" on_model CONNECTX_INJECT=accept:addr-change rdm_talks
step "a slow subnet administrator" on_model 'CONNECTX_INJECT=route-delay 2100' both_talk
step "a probe makes no path query" on_model probe_reuses_the_path
step "enhanced connection establishment" on_model CONNECTX_LINK=roce options_are_negotiated
step "a DSCP" on_model class_is 104 Dscp26
step "a named class" on_model FI_FORKVERBS_DSCP_LOW_LATENCY=46 class_is 184 LowLatency
step "a fenced send waits for a read" on_model 'CONNECTX_INJECT=read-delay 50' passes msg '*AFencedSend*'
step "400 busy peers, and no resizing" on_model many_busy_peers
finish
