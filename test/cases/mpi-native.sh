#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 5.10 6.1
# time-limit: 240
# packets: 20000
# Four forking Open MPI ranks, on what FI_PROVIDER=forkverbs alone selects: native RDM.
. "$(dirname "$0")/lib/mpi.sh"

forking_ranks forkverbs
