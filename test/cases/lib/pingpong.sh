# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# libfabric's own fi_pingpong, with its data checks on.

# shellcheck source=test/cases/lib/case.sh
. "$(dirname "${BASH_SOURCE[0]}")/case.sh"

need fi_pingpong ss

is_listening() {
  [[ -n $("${@:2}" ss -Hltn "sport = $1") ]]
}

# check_side LOG PROVIDER
# libfabric lets only the named core provider answer, but may put a utility provider on top. Each layer
# opens a fabric. (With -v, fi_pingpong would name its provider, but also print a line for every byte.)
check_side() {
  local layers=1 opened
  [[ $2 != *';'* ]] || layers=2
  # The alias's RDM has a layered name, but is one provider.
  if [[ $2 == 'verbs;ofi_rxm' ]] && grep -qE 'registering provider: verbs \([0-9]{4}\.' "$1"; then layers=1; fi
  opened=$(grep -c 'Opened fabric' "$1") || true
  # In libfabric 2, ofi_rxm opens a third for collectives.
  ((opened == layers || (layers == 2 && opened == 3))) || fail "$opened layers answered instead of $2"
  grep -E '^[0-9.]+[km]? +[0-9]+ +=[0-9]+ ' "$1" || fail "no transfer was acknowledged"
}

# pingpong_via LAUNCHER ADDRESS TYPE SERVER_PROVIDER CLIENT_PROVIDER SIZE [OPTION...]
# LAUNCHER starts the server, on the host that has ADDRESS.
pingpong_via() {
  local launcher=$1 address=$2 logs port=$((20000 + RANDOM % 10000)) server status=0
  local command=(env FI_LOG_LEVEL=info FI_LOG_PROV=core timeout "$(sized 60 600)"
    fi_pingpong -c -e "$3" -I "$(sized 5 20)" -S "$(sized "$6" all)")
  logs=$(mktemp -d)
  "$launcher" "${command[@]}" "${@:7}" -p "$4" -B "$port" >"$logs/server" 2>&1 &
  server=$!
  wait_until 30 is_listening "$port" "$launcher"
  "${command[@]}" "${@:7}" -p "$5" -P "$port" "$address" >"$logs/client" 2>&1 || status=$?
  wait "$server" || status=$?
  # Standard output is written last, and a table of all sizes must not hide the error before it.
  ((status == 0)) || fail "fi_pingpong exited with $status:"$'\n'"$(tail -n "$(sized 24 72)" "$logs"/*)"
  check_side "$logs/server" "$4"
  check_side "$logs/client" "$5"
}

# pingpong TYPE SERVER_PROVIDER CLIENT_PROVIDER SIZE [OPTION...]
pingpong() {
  pingpong_via env "$FORKVERBS_TEST_ADDRESS" "$@"
}

# The same, with the server on the other host.
pingpong_with_peer() {
  pingpong_via on-peer "$FORKVERBS_TEST_PEER_ADDRESS" "$@"
}
