#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 5.10 6.12
# time-limit: 240
# packets: 3000
# What scripts/demo shows: stock verbs works until the fork, and forkverbs works throughout.
. "$(dirname "$0")/lib/case.sh"

table=$(mktemp)
fabtests/demo/compare | tee "$table"
grep -qE '^provider +verbs;ofi_rxm +forkverbs$' "$table" || fail "the wrong providers answered"
grep -qE '^parent, before the fork +ok: .* ok: ' "$table" || fail "the loader must work on both before it forks"
grep -qE '^worker . +FAILED' "$table" || fail "no worker failed on the stock provider"
(($(grep -cE '^(worker|parent).*  ok: 8 blocks, all correct$' "$table") == 6)) || fail "a step failed on forkverbs"
