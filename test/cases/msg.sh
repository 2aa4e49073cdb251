#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 6.1 7.3
# MSG and DGRAM endpoints and event queues through the public API, alone and against the stock provider.
# Not on 5.10: tests that send with no receive posted hang there, apparently inside Soft-RoCE.
. "$(dirname "$0")/lib/case.sh"

need "$FORKVERBS_BUILD/test/device/msg_tests"
FI_FORKVERBS_PEER_TIMEOUT=4 "$FORKVERBS_BUILD/test/device/msg_tests"
