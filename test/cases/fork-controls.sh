#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# The suite can fail: on the stock provider, and on ours with its protection switched off.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

need_guest

here=(-s "$FORKVERBS_TEST_ADDRESS" -T 15)
stale='^memory/huge-pages +FAIL .*(does not hold the reply|wrong data)'

unprotected() {
  FI_FORKVERBS_FORK_MODE=none suite_says 1 "$stale" -p forkverbs -e "$1" "${here[@]}" -t memory/huge-pages
}

stock_with_holes() {
  RDMAV_FORK_SAFE=1 suite_says 1 '^memory/heap +FAIL .*child: crashed' -p verbs -e msg "${here[@]}" -t memory/heap
}

step "stock verbs works when nothing but a shell is forked" \
  suite_says 0 '^1 passed' -p verbs -e msg "${here[@]}" -t kind/system
step "stock verbs' four children cannot send" \
  suite_says 1 '^new/four-children +FAIL .*child: timed out' -p verbs -e msg "${here[@]}" -t new/four-children
step "stock verbs with RDMAV_FORK_SAFE leaves holes in the child's heap" stock_with_holes
step "mode none loses huge pages on MSG" unprotected msg
step "mode none loses huge pages on RDM" unprotected rdm
finish
