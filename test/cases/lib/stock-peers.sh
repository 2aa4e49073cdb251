# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Helpers for test/interop/stock_peers, whose processes each run on the stock provider or on ours.

# shellcheck source=test/cases/lib/alias.sh
. "$(dirname "${BASH_SOURCE[0]}")/alias.sh"

export stock_peers=$FORKVERBS_BUILD/test/interop/stock_peers
need "$stock_peers"

# warns TEXT ARGUMENT...: the scenarios pass, and our log has the text.
warns() {
  FI_LOG_LEVEL=warn "$stock_peers" "${@:2}" 2>"$TMPDIR/warnings" || fail "$(tail "$TMPDIR/warnings")"
  grep -m 1 -- "$1" "$TMPDIR/warnings" || fail "no warning names $1"
}
