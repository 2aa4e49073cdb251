#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 5.10 6.12
# fi_pingpong on MSG endpoints, alone, against the stock provider, and under ofi_rxm.
. "$(dirname "$0")/lib/pingpong.sh"

step "msg" pingpong msg forkverbs forkverbs 65536
step "msg, stock server" pingpong msg verbs forkverbs 65536
step "msg, stock client" pingpong msg forkverbs verbs 65536
step "rdm through ofi_rxm" pingpong rdm 'forkverbs;ofi_rxm' 'forkverbs;ofi_rxm' 262144
finish
