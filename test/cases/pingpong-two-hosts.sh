#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10+6.12
# full-runs-on: 6.12+6.1
# time-limit: 180
# fi_pingpong between two hosts, with the stock provider on either.
. "$(dirname "$0")/lib/alias.sh"

stock_on_peer() {
  as_stock on-peer "$@"
}

step "msg, stock server" pingpong_with_peer msg verbs forkverbs 65536
step "msg, stock client" pingpong_with_peer msg forkverbs verbs 65536
step "dgram, stock server" pingpong_with_peer dgram verbs forkverbs 1024
alias_answers
FI_OFI_RXM_USE_SRX=1 step "the alias, stock server" as_alias pingpong_via stock_on_peer \
  "$FORKVERBS_TEST_PEER_ADDRESS" rdm 'verbs;ofi_rxm' 'verbs;ofi_rxm' 262144
step "rdm" pingpong_with_peer rdm forkverbs forkverbs 262144
finish
