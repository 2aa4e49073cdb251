#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# time-limit: 240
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

# withholds RELEASE OPTION...: what fi_info finds on this device, it does not on a Broadcom one, and says why.
withholds() {
  local output
  fi_info -p forkverbs "${@:2}" >/dev/null
  (($(pkg-config --modversion libibverbs | cut -d . -f 3) < $1)) || skip "rdma-core $1 has mended the driver"
  ! output=$(PICKY_VENDOR=0x14e4 LD_PRELOAD=$driver FI_LOG_LEVEL=info fi_info -p forkverbs "${@:2}" 2>&1) ||
    fail "it was offered"
  grep "use rdma-core $1" <<<"$output"
}

lacks_shared_receives() {
  (($(pkg-config --modversion libibverbs | cut -d . -f 3) < 64)) || skip "rdma-core 64 has mended the driver"
  PICKY_VENDOR=0x14e4 LD_PRELOAD=$driver fi_info -v -p forkverbs -t FI_EP_MSG | grep 'max_ep_srx_ctx: 0$'
}

readonly rdm_filter='Messages.EverySmallSize:Messages.Empty*:Messages.*Inject*:Messages.More*:Rma.EveryForm*'
step "msg" run_tests msg_tests '*EveryFormOfSend*/Safe:*EveryFormOfWrite*/Safe'
step "an empty read" run_tests msg_tests '*AnEmptyRead*/Safe'
step "an empty receive" run_tests msg_tests '*AnEmptyMessage*/Safe'
step "a receive after the end" run_tests msg_tests '*PostedAfterThePeersShutdown*/Safe'
step "rdm" run_tests rdm_tests "$rdm_filter"
PICKY_VENDOR=0x8086 step "msg as Intel" run_tests msg_tests '*EveryFormOfSend*/Safe'
PICKY_VENDOR=0x8086 step "a shutdown as Intel" run_tests msg_tests '*WhatArrivedBefore*/Safe'
PICKY_VENDOR=0x8086 step "rdm as Intel" run_tests rdm_tests "$rdm_filter"
PICKY_VENDOR=0x1077 step "rdm as QLogic" run_tests rdm_tests 'Messages.*Inject*:Connections.CloseDrains*'
PICKY_NO_SRQ=1 step "rdm without shared receive queues" run_tests rdm_tests \
  "$rdm_filter:Load.F*:Connections.*Peer*:Connections.Whole*:Churn.*"
PICKY_MAX_CQE=4200 step "rdm with more peers than a completion queue serves" run_tests rdm_tests 'ManyPeers.*'
step "no shared receives on an old bnxt_re" lacks_shared_receives
step "no atomics on an old bnxt_re" withholds 47 -t FI_EP_MSG -c FI_ATOMIC
finish
