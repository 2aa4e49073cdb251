#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 180
# A short run of each fuzzer.
. "$(dirname "$0")/lib/case.sh"

need clang++
FORKVERBS_BUILD=$TMPDIR scripts/fuzz --seconds "$(sized 2 60)"
