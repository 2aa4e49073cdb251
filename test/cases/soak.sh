#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 6.12
# A short run of what scripts/soak runs.
. "$(dirname "$0")/lib/case.sh"

"$FORKVERBS_BUILD/fabtests/soak/soak" -s "$FORKVERBS_TEST_ADDRESS" -t "$(sized 15 120)" -r 240 -F 20
