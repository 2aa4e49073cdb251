#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 5.10 6.1
# time-limit: 240
# packets: 0 0
# Four forking Open MPI ranks of one host, which send nothing through its NIC.
. "$(dirname "$0")/lib/mpi.sh"

FI_FORKVERBS_SHM=1 forking_ranks forkverbs
