#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# Real libmlx5 on the ConnectX model: the stock provider's crash, our doorbell records, and a child's SRQ in use.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "$0")/lib/case.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

program=$FORKVERBS_BUILD/test/mlx5/doorbells
need "$program"

# Only without copy-on-fork does the provider have to keep the driver's queues out of a fork.
on_model CONNECTX_COPY_ON_FORK=0 FI_PROVIDER=verbs,forkverbs "$program"
