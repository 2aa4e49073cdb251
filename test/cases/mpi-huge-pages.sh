#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# full-runs-on: 6.1 6.12
# time-limit: 240
# Forking ranks whose buffers are private huge pages, which Linux 5.10 does not copy when pinned.
. "$(dirname "$0")/lib/mpi.sh"

free_pages=$(awk '/^HugePages_Free/ { print $2 }' /proc/meminfo)
[[ -n ${FORKVERBS_TEST_GUEST:-} ]] || ((free_pages >= 64)) || skip "raise vm.nr_hugepages to 64"
forking_ranks forkverbs -- --huge-pages
