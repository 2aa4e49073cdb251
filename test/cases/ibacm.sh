#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# Forks on a host that runs ibacm. librdmacm has one socket to it, which parent and children would share.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

need_guest
need python3 "$FORKVERBS_BUILD/test/device/msg_tests"
readonly socket=/run/ibacm.sock clients=$TMPDIR/clients
python3 test/quirks/ibacm.py "$socket" >"$clients" &
readonly mock=$!
trap 'kill "$mock"; rm -f "$socket"' EXIT
wait_until 30 test -S "$socket"

stock_asks_it() {
  "$FORKVERBS_BUILD/test/device/msg_tests" --gtest_brief=1 --gtest_filter='*ARejection*/verbs_to_forkverbs' >/dev/null
  [[ -s $clients ]]
}

run_suite forkverbs rdm -t new/four-children
run_suite forkverbs msg -t new/four-children
step "no process of ours opened the socket" test ! -s "$clients"
step "the stock provider does" stock_asks_it
finish
