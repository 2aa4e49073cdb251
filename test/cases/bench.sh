#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# scripts/bench still measures, and still judges. No figure of the provider's is asserted here.
# runs-on: host
# full-runs-on: 6.1
. "$(dirname "$0")/lib/case.sh"

export FORKVERBS_BENCH_OUTPUT=$TMPDIR/bench

# measures ROW PROVIDER
measures() {
  scripts/bench --no-build --address "$FORKVERBS_TEST_ADDRESS" --json --only "$2" "$1" | tee "$TMPDIR/json"
  grep -q "\"row\": \"$1\".*\"$2\": {\"value\": [0-9.]*[1-9]" "$TMPDIR/json"
}

# The stock provider rings one doorbell for each message, and signals each.
measures_on_model() {
  need valgrind "$FORKVERBS_BUILD/test/mlx5/connectx"
  [[ -e /etc/libibverbs.d/mlx5.driver ]] || missing "libmlx5 (ibverbs-providers)"
  [[ -z ${FORKVERBS_TEST_SANITIZED:-} ]] || skip "Valgrind cannot run a sanitized program"
  scripts/bench --no-build --json --only stock,forkverbs --shape two-cqs cx-msg | tee "$TMPDIR/json" || true
  grep -q '"stock": {"two-cqs": {"value": [1-9][^}]*"doorbells": 1, "signalled": 1}' "$TMPDIR/json"
  grep -q '"forkverbs": {"two-cqs": {"value": [1-9][^}]*"locked": [0-9.]*, "lines": [1-9]' "$TMPDIR/json"
}

# write_fields FILE LINE...
write_fields() {
  printf '%s\n' "${@:2}" | tr ' ' '\t' >"$TMPDIR/$1"
}

# expect_verdict VERDICT SCRIPT FILE...
expect_verdict() {
  local status=0 wanted=1 benchmarks=$PWD/fabtests/benchmarks
  [[ $1 != holds ]] || wanted=0
  env -C "$TMPDIR" awk -v 'providers=stock forkverbs' -f "$benchmarks/markdown.awk" -f "$benchmarks/$2" "${@:3}" \
    >"$TMPDIR/table" || status=$?
  grep -w "$1" "$TMPDIR/table"
  ((status == wanted))
}

# judges VERDICT TARGET FIGURE...: each figure is "PROVIDER NAME VALUE".
judges() {
  printf 'row\tusual\tstep\t-\t=\t=\t%s\tTitle\n' "$2" >"$TMPDIR/rows"
  write_fields figures "${@:3}"
  expect_verdict "$1" table.awk rows figures
}

# judges_shapes VERDICT TARGET FIGURE...: the figures are added to some that meet every target.
judges_shapes() {
  printf 'cx-%s\tconnectx\tlarge\t%s\t-\tTitle\n' row "$2" big - >"$TMPDIR/rows"
  write_fields plan 'forkverbs callgrind '{one-cq,mpich}' row'
  write_fields limits 'row@mpich 1 1 4 100'
  write_fields figures {'stock row@one-cq','stock row@mpich'}' 1000' 'ucx row@one-cq 100' 'forkverbs row@one-cq 100' \
    'forkverbs big@mpich 100' "${@:3}"
  expect_verdict "$1" connectx.awk rows plan limits figures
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

verdicts_by_shape() {
  judges_shapes holds '1.35 UCX, 0.45 stock' 'forkverbs row@mpich 135'
  judges_shapes MISSED '1.35 UCX, 0.45 stock' 'forkverbs row@mpich 136'
  judges_shapes MISSED '1.35 UCX, 0.45 stock' 'forkverbs row@mpich 135' 'stock row@mpich 299'
  judges_shapes holds '1.1 larger' 'forkverbs row@mpich 300' 'forkverbs row@mpich.copies 195'
  judges_shapes MISSED '1.1 larger' 'forkverbs row@mpich 300' 'forkverbs row@mpich.copies 185'
  judges_shapes MISSED '1.05 cx-big' 'forkverbs row@mpich 106'
  judges_shapes MISSED '1 UCX' 'forkverbs row@mpich 100' 'forkverbs row@mpich.doorbells 1.02'
  judges_shapes MISSED '1 UCX' 'forkverbs row@mpich 100' 'forkverbs row@mpich.lines 109'
  judges_shapes FAILED '1 UCX'
}

# The host has the model, and a guest has a device.
if [[ -z ${FORKVERBS_TEST_ADDRESS:-} ]]; then
  step "verdicts" verdicts
  step "verdicts by the worst shape" verdicts_by_shape
  step "counting on the ConnectX model" measures_on_model
  finish
  exit
fi
step "counting by single steps" measures registration forkverbs
step "counting system calls" measures registration-calls forkverbs
step "timing a device" measures msg-latency raw
if have valgrind; then
  step "counting with callgrind" measures msg-window raw
else
  step "counting with callgrind" missing valgrind
fi
finish
