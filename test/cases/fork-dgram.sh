#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: 5.10 6.1 6.12 7.3
# time-limit: 400
# The fork suite on DGRAM endpoints.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

run_suite forkverbs dgram
finish
