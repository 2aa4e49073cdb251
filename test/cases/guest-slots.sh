#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# Those who wait for a guest slot get it one at a time, in the order in which they came.
. "$(dirname "$0")/lib/case.sh"
. "$FORKVERBS_SOURCE/test/guest/qemu.sh"

FORKVERBS_CACHE=$(mktemp -d) FORKVERBS_GUEST_SLOTS=1
cd "$FORKVERBS_CACHE"

last_ticket() {
  stat -c %i slot-ticket.lock 2>/dev/null || true
}

ticket_differs_from() {
  [[ $(last_ticket) != "$1" ]]
}

for turn in {1..6}; do
  before=$(last_ticket)
  (
    take_slots 1
    echo "$turn in" >>turns
    wait_until 60 test -e all-queued
    echo "$turn out" >>turns
  ) &
  wait_until 30 ticket_differs_from "$before"
done
touch all-queued
wait
diff turns <(printf '%s\n' {1..6}' '{in,out})
