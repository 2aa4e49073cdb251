#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# scripts/bench still measures, and still judges. No figure of the provider's is asserted here.
# full-runs-on: 6.1
. "$(dirname "$0")/lib/case.sh"

export FORKVERBS_BENCH_OUTPUT=$TMPDIR/bench

# measures ROW PROVIDER
measures() {
  scripts/bench --no-build --address "$FORKVERBS_TEST_ADDRESS" --json --only "$2" "$1" | tee "$TMPDIR/json"
  grep -q "\"row\": \"$1\".*\"$2\": {\"value\": [0-9.]*[1-9]" "$TMPDIR/json"
}

# judges VERDICT TARGET FIGURE...: each figure is "PROVIDER NAME VALUE".
judges() {
  local status=0 wanted=1
  [[ $1 != holds ]] || wanted=0
  printf 'row\tusual\tstep\t-\t=\t=\t%s\tTitle\n' "$2" >"$TMPDIR/rows"
  printf '%s\n' "${@:3}" | tr ' ' '\t' >"$TMPDIR/figures"
  awk -v 'providers=stock forkverbs' -f fabtests/benchmarks/markdown.awk -f fabtests/benchmarks/table.awk \
    "$TMPDIR/rows" "$TMPDIR/figures" >"$TMPDIR/table" || status=$?
  grep -w "$1" "$TMPDIR/table"
  ((status == wanted))
}

verdicts() {
  judges holds '<= 0.35 stock' 'stock row 1000' 'forkverbs row 350'
  judges MISSED '<= 0.35 stock' 'stock row 1000' 'forkverbs row 351'
  judges MISSED '< 1 stock' 'stock row 1000' 'forkverbs row 1000'
  judges MISSED '<= 1.3 base' 'stock row 9000' 'forkverbs row 140' 'forkverbs row.base 100'
  judges MISSED '<= 64' 'stock row 2000' 'forkverbs row 100'
  judges FAILED '< 1 stock' 'stock row 1000'
  judges FAILED '< 1 stock' 'forkverbs row 1'
}

step "verdicts" verdicts
step "counting by single steps" measures registration forkverbs
step "counting system calls" measures registration-calls forkverbs
step "timing a device" measures msg-latency raw
if have valgrind; then
  step "counting with callgrind" measures msg-window raw
else
  step "counting with callgrind" missing valgrind
fi
finish
