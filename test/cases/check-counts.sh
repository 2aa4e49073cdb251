#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# scripts/check never counts a case that failed, crashed or ran nothing as passed.
. "$(dirname "$0")/lib/case.sh"
. "$(dirname "$0")/lib/results.sh"

# counts EXPECTED STATUS LINE...
counts() {
  local stem
  stem=$(mktemp -d)/case
  printf '%s\n' "${@:3}" >"$stem.log"
  record_result "$stem" "$2" 0 >/dev/null
  [[ $(<"$stem.result") == "$1" ]] || fail "counted $(<"$stem.result") instead of $1"
}

all_outcomes_are_counted() {
  counts '1 0 0' 0 'some output'
  counts '0 1 0' 1 'some output'
  counts '0 0 1' 77 'skipped: no device'
  counts '3 0 2' 0 '3 passed, 0 failed, 2 skipped'
  counts '3 1 0' 0 '3 passed, 1 failed, 0 skipped'
  counts '3 1 0' 139 '3 passed, 0 failed, 0 skipped'
  counts '0 1 0' 0 '0 passed, 0 failed, 0 skipped'
  counts '0 1 0' 0 '[  PASSED  ] 0 tests.'
  counts '5 1 2' 1 '[  PASSED  ] 4 tests.' '[  SKIPPED ] 2 tests, listed below:' '[  PASSED  ] 1 test.' \
    '[  FAILED  ] 1 test, listed below:' '[  FAILED  ] Suite.Name'
  counts '4 1 0' 124 '[  PASSED  ] 4 tests.' '[ RUN      ] Suite.Hangs'
}

all_outcomes_are_counted
