#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 6.1
# A peer on bare verbs that sends wrong lengths, ids, credits and keys.
. "$(dirname "$0")/lib/case.sh"

FI_FORKVERBS_UNEXPECTED_LIMIT=262144 "$FORKVERBS_BUILD/test/faults/fault_tests" -j 3 \
  'bad/length/*' 'bad/number/*' 'bad/rxm/*' bad/keys bad/foreign-msg-caller
FI_OFI_RXM_USE_RNDV_WRITE=1 "$FORKVERBS_BUILD/test/faults/fault_tests" bad/rxm-settings/writes
FI_OFI_RXM_BUFFER_SIZE=8192 "$FORKVERBS_BUILD/test/faults/fault_tests" bad/rxm-settings/small-buffer
