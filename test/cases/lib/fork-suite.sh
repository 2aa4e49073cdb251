# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Helpers for the cases that run fi_forkverbs_fork.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "${BASH_SOURCE[0]}")/case.sh"

suite=$FORKVERBS_BUILD/fabtests/fork/fi_forkverbs_fork
need "$suite"

resource_counts() {
  rdma resource show | grep -Eo '(qp|cq|mr|cm_id) [0-9]+' | xargs
}

counts_are() {
  [[ $(resource_counts) == "$1" ]]
}

# run_suite PROVIDER TYPE [ARGUMENT...]: adds the suite's counts to this case's. In a guest, nothing may be
# skipped, and the kernel must hold nothing afterwards that it did not hold before.
run_suite() {
  local log=$TMPDIR/suite.log options=(-p "$1" -e "$2" -s "$FORKVERBS_TEST_ADDRESS") before passed failed skipped
  [[ ${FORKVERBS_TEST_FULL:-0} == 0 ]] || options+=(--full)
  # A sanitizer's malloc has no huge pages.
  [[ -z ${FORKVERBS_TEST_SANITIZED:-} ]] || options+=(-x memory/huge-heap)
  if [[ ${FORKVERBS_TEST_DRIVER:-} == siw ]]; then
    options+=(-x setup/no-netlink)
    step setup/no-netlink skip "libibverbs finds an siw device only through netlink"
  fi
  if [[ -n ${FORKVERBS_TEST_GUEST:-} ]]; then
    options+=(--exclusive)
    before=$(resource_counts)
  fi
  "$suite" "${options[@]}" "${@:3}" | tee "$log" || (($? == 1)) || fail "the suite did not run"
  grep -q "^Fork suite: $1, $2," "$log" || fail "a provider other than $1 answered"
  read -r passed _ failed _ skipped _ < <(tail -n 1 "$log")
  steps_passed=$((steps_passed + passed)) steps_failed=$((steps_failed + failed))
  steps_skipped=$((steps_skipped + skipped))
  [[ -n ${FORKVERBS_TEST_GUEST:-} ]] || return 0
  ((skipped == 0)) || fail "a guest can stage every case, yet $skipped were skipped"
  wait_until 20 counts_are "$before"
}

# suite_says STATUS PATTERN ARGUMENT...: the suite exits with that status, and prints a line that matches.
suite_says() {
  local output status=0
  output=$("$suite" "${@:3}" 2>&1) || status=$?
  echo "$output"
  ((status == $1)) || fail "the status is $status, not $1"
  grep -Eq -- "$2" <<<"$output" || fail "no line matches: $2"
}
