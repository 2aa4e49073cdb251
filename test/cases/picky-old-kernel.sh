#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# A driver that allocates its own queues, on a kernel that would move them; see test/quirks/picky_memory.c.
. "$(dirname "$0")/lib/case.sh"

readonly driver=$FORKVERBS_BUILD/test/quirks/.libs/picky_driver.so tool=$FORKVERBS_BUILD/tools/fi_forkverbs_check
need_guest
need "$driver" "$tool"

forks_and_talks() {
  env "$@" PICKY_OLD_KERNEL=1 LD_PRELOAD="$driver" "$tool"
}

step "every queue has advice, in parent and child" forks_and_talks
step "the same with RDMAV_FORK_SAFE" forks_and_talks RDMAV_FORK_SAFE=1
finish
