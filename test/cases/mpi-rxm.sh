#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# full-runs-on: 5.10 6.12
# time-limit: 240
# Four forking Open MPI ranks, on ofi_rxm over our MSG endpoints, with no other setting.
. "$(dirname "$0")/lib/mpi.sh"

forking_ranks 'forkverbs;ofi_rxm'
