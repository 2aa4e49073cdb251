#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10+6.12
# time-limit: 300
# The fork suite, with its server on another host and another kernel.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

need_guest

# The server is remote, while a parent and its children reach each other through shared memory.
export FI_FORKVERBS_SHM=1
for type in msg rdm dgram; do
  on-peer "$suite" -p forkverbs -e $type -s "$FORKVERBS_TEST_PEER_ADDRESS" --server &
  server=$!
  cases=(-t new/four-children -t 'inherit/*' -t kind/daemon -t memory/huge-pages)
  [[ $FORKVERBS_TEST_FULL == 0 ]] || cases=(-I 50)
  run_suite forkverbs $type "${cases[@]}" "$FORKVERBS_TEST_PEER_ADDRESS"
  wait $server || fail "the $type server ended with status $?"
done
finish
