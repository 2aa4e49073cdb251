#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 180
# full-time-limit: 900
# A short run of each fuzzer. The live endpoint takes minutes to compile, so only --full has it.
. "$(dirname "$0")/lib/case.sh"

need clang++
read -ra targets <<<"msg_cm_data rdm_handshake $(sized '' rdm_frame)"
FORKVERBS_FUZZ=$TMPDIR scripts/fuzz --seconds "$(sized 2 60)" "${targets[@]}"
