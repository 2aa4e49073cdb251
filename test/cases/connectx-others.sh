#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 300
# Programs that are known to work on real cards work on the ConnectX model, which is the check on the model.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "$0")/lib/case.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

need fi_pingpong ss
export ucx=$FORKVERBS_CACHE/ucx

is_listening() {
  [[ -n $(ss -Hltn "sport = $1") ]]
}

# both_sides SERVER_OPTION CLIENT_OPTION COMMAND...: the two options take the port of the programs' own socket.
both_sides() {
  local port=$((20000 + RANDOM % 10000)) server
  timeout 100 "${@:3}" "$1" "$port" >/dev/null &
  server=$!
  wait_until 30 is_listening "$port"
  timeout 100 "${@:3}" "$2" "$port" 127.0.0.1
  wait "$server"
  expect_no_errors
}

# stock PROVIDER TYPE SIZE
stock() {
  # On a busy host, ofi_rxm can hear that its peer has closed before it reads its last completions, and then
  # loses them. It does not, if it seldom looks.
  FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000 both_sides -B -P fi_pingpong -c -I 5 -p "$1" -e "$2" -S "$3"
  (($(traced '^modify-qp .* state=3') >= 2)) || fail "the two sides did not use the model"
}

# perftest TRANSPORT TEST SIZE
perftest() {
  [[ -x $ucx/bin/ucx_perftest ]] || skip "UCX is missing: --full installs it, if there is micromamba"
  # A strong fence reads through a key that UCX only has with DEVX. The host has no route for the interface.
  UCX_TLS=$1 UCX_FENCE_MODE=weak UCX_IB_ROCE_REACHABILITY_MODE=all \
    both_sides -p -p "$ucx/bin/ucx_perftest" -f -n 50 -w 5 -t "$2" -s "$3"
  (($(traced '^modify-qp .* state=3 peer=[1-9]') >= 2)) || fail "the two sides did not connect on the model"
}

if [[ ${FORKVERBS_TEST_FULL:-0} == 1 && ! -x $ucx/bin/ucx_perftest ]] && have micromamba; then
  conda_forge_install "$ucx" ucx
fi

for link in $(sized ipoib 'ipoib roce'); do
  step "verbs, msg, $link" on_model "CONNECTX_LINK=$link" stock verbs msg "$(sized 65536 all)"
  step "verbs, dgram, $link" on_model "CONNECTX_LINK=$link" stock verbs dgram 1024
  step "ofi_rxm, $link" on_model "CONNECTX_LINK=$link" stock 'verbs;ofi_rxm' rdm "$(sized 300000 all)"
  # rc_v is rc_verbs with the UD transport through which UCX connects it.
  for transport in rc_v rc_x; do
    for test in $(sized tag_bw:200000 'tag_lat:8 tag_bw:200000 ucp_put_bw:5000 ucp_get:5000 ucp_fadd:8'); do
      step "UCX, $transport, $test, $link" on_model "CONNECTX_LINK=$link" perftest "$transport" "${test%:*}" "${test#*:}"
    done
  done
done
step "verbs, msg, AF_IB" on_model CONNECTX_LINK=infiniband stock verbs msg 65536
finish
