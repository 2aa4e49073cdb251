# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# fi_pingpong between our alias and the stock provider, which both answer to "verbs".

# shellcheck source=test/cases/lib/pingpong.sh
. "$(dirname "${BASH_SOURCE[0]}")/pingpong.sh"

# Both are launchers: they run their arguments.
as_alias() {
  FI_PROVIDER_PATH=$FORKVERBS_BUILD/prov/forkverbs/as-verbs/.libs FI_UNIVERSE_SIZE=1024 "$@"
}

# With the default universe of 1024, stock asks for a larger CQ than Soft-RoCE has.
as_stock() {
  FI_PROVIDER_PATH=/nonexistent FI_UNIVERSE_SIZE=4 "$@"
}

# Prints the launcher that suits libfabric's log. Only the alias has a version of four digits.
who_answered() {
  if grep -qE 'registering provider: verbs \([0-9]{4}\.' "$1"; then echo as_alias; else echo as_stock; fi
}

# If the alias fails to load, the built-in providers answer in silence. Only native RDM has keys of 8 bytes.
alias_answers() {
  [[ $(as_alias fi_info -v -p 'verbs;ofi_rxm') == *'mr_key_size: 8'*'driver: forkverbs'* ]] ||
    fail "the alias did not answer"
}

# mixed_pingpong SERVER_LAUNCHER CLIENT_LAUNCHER TYPE SIZE [OPTION...]
mixed_pingpong() {
  local provider=verbs logs barrier=$FORKVERBS_BUILD/test/quirks/.libs/part_together.so
  if [[ $3 == rdm ]]; then
    provider='verbs;ofi_rxm'
    need "$barrier"
    local -x LD_PRELOAD=$barrier
  fi
  logs=$(mktemp -d)
  TMPDIR=$logs "$2" pingpong_via "$1" "$FORKVERBS_TEST_ADDRESS" "$3" "$provider" "$provider" "${@:4}"
  [[ $(who_answered "$logs"/*/server) == "$1" ]] || fail "the server did not run $1"
  [[ $(who_answered "$logs"/*/client) == "$2" ]] || fail "the client did not run $2"
}

# use_libfabric system|VERSION: for the rest of the step.
use_libfabric() {
  [[ $1 != system ]] || return 0
  export LD_LIBRARY_PATH=$FORKVERBS_CACHE/libfabric-$1/lib
  [[ -e $LD_LIBRARY_PATH/libfabric.so.1 ]] || missing "libfabric $1, which micromamba installs from conda-forge,"
  fi_info --version | grep "^libfabric: $1\."
}
