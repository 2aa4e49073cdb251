#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# full-runs-on: 6.1 6.12
# time-limit: 240
# mpi4py with multiprocessing workers that read buffers which their rank has sent and received.
. "$(dirname "$0")/lib/mpi.sh"

[[ -d /usr/lib/python3/dist-packages/mpi4py ]] || missing mpi4py
open_mpi forkverbs /usr/bin/python3 -B -m mpi4py test/mpi/forking_pool.py
