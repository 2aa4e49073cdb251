#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# Messages and RMA under a driver that is stricter than Soft-RoCE; see test/quirks/picky_driver.c.
. "$(dirname "$0")/lib/case.sh"

readonly driver=$FORKVERBS_BUILD/test/quirks/.libs/picky_driver.so tests=$FORKVERBS_BUILD/test/device
need "$driver" "$tests/msg_tests" "$tests/rdm_tests"

# run_tests PROGRAM FILTER
run_tests() {
  local output
  output=$(LD_PRELOAD=$driver "$tests/$1" --gtest_filter="$2" --gtest_brief=1 2>&1) || fail "$output"
  grep '^\[  PASSED  \] [1-9]' <<<"$output" | tr -d '[]'
}

step "msg" run_tests msg_tests '*EveryFormOfSend*/Safe:*EveryFormOfWrite*/Safe'
step "rdm" run_tests rdm_tests 'Messages.EverySmallSize:Messages.Empty*:Messages.*Inject*:Messages.More*:Rma.EveryForm*'
finish
