#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 120
# full-time-limit: 1800
# The RDM protocol over the simulated transport and over shared memory, against a model of libfabric's rules.
. "$(dirname "$0")/lib/case.sh"

step "no seed breaks a rule" "$FORKVERBS_BUILD/test/sim/simulate" 0 "$(sized 5000 100000)"
step "a ping that crosses the close after a goodbye" "$FORKVERBS_BUILD/test/sim/simulate" 395183 1
step "none does over shared memory" "$FORKVERBS_BUILD/test/sim/simulate_shm" 0 "$(sized 500 10000)"
finish
