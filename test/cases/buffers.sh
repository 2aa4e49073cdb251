#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10 6.12 7.3
# full-runs-on: 6.1
# time-limit: 240
# Transfers from and into unregistered memory use the right pages, and leave no trace on them.
. "$(dirname "$0")/lib/case.sh"

need_guest
need "$FORKVERBS_BUILD/test/device/buffer_tests"
FORKVERBS_TEST_ROUNDS=${FORKVERBS_TEST_ROUNDS:-$(sized 7 119)} "$FORKVERBS_BUILD/test/device/buffer_tests"
