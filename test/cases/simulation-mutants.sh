#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: host
# time-limit: 600
# The simulation's own control: it notices each guarantee that is taken out of the protocol.
. "$(dirname "$0")/lib/case.sh"

step "each lost guarantee is found" test/sim/mutants
finish
