#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10+6.12
# full-runs-on: 6.12+6.1
# time-limit: 180
# fi_pingpong between two hosts, with the stock provider on either.
. "$(dirname "$0")/lib/pingpong.sh"

step "msg, stock server" pingpong_with_peer msg verbs forkverbs 65536
step "msg, stock client" pingpong_with_peer msg forkverbs verbs 65536
step "rdm" pingpong_with_peer rdm forkverbs forkverbs 262144
finish
