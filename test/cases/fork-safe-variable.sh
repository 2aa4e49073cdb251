#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: 5.10 6.1 7.3
# time-limit: 600
# The fork suite with libibverbs' own tracking switched on.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

export RDMAV_FORK_SAFE=1
run_suite forkverbs msg
run_suite forkverbs rdm
run_suite forkverbs dgram -t 'inherit/*' -t 'memory/*'
finish
