#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10 6.1
# full-runs-on: 6.12
# The unit tests that depend on the kernel, where there are huge pages for them.
. "$(dirname "$0")/lib/case.sh"

need_guest
tests=$FORKVERBS_BUILD/test/unit/unit_tests
need "$tests"
filter='Advice.*:Memory/*:OwnPages.*'
# Nothing is cached before Linux 5.19, so nothing is watched.
[[ $(uname -r) == 5.10.* ]] || filter+=':Monitor.*'
"$tests" --gtest_filter="$filter" | tee "$TMPDIR/output"
grep -q 'OK.*/HugePages' "$TMPDIR/output" || fail "no test had huge pages"
if grep -q SKIPPED "$TMPDIR/output"; then fail "this kernel should have skipped nothing"; fi
