#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 5.10 6.12
# Forks beside another library that uses verbs, and beside threads that take no lock.
. "$(dirname "$0")/lib/case.sh"

need_guest
need "$FORKVERBS_BUILD/test/device/process_tests"
"$FORKVERBS_BUILD/test/device/process_tests"
