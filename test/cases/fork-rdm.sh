#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10 7.3 siw
# full-runs-on: 6.1 6.12
# time-limit: 400
# packets: 25000
# The fork suite on RDM endpoints.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

run_suite forkverbs rdm
finish
