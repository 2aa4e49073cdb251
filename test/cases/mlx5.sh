#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# Real libmlx5, simulated kernel, control path only: the stock provider's crash, and our doorbell records.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "$0")/lib/case.sh"

program=$FORKVERBS_BUILD/test/mlx5/doorbells
need "$program"
[[ -e /etc/libibverbs.d/mlx5.driver ]] || missing "libmlx5 (ibverbs-providers)"

export SYSFS_PATH=$TMPDIR/sys
while read -r file value; do
  mkdir -p "$(dirname "$SYSFS_PATH/class/$file")"
  echo "$value" > "$SYSFS_PATH/class/$file"
done << EOF
infiniband_verbs/abi_version            6
infiniband_verbs/uverbs0/ibdev          mlx5_0
infiniband_verbs/uverbs0/abi_version    1
infiniband_verbs/uverbs0/dev            1:5
infiniband/mlx5_0/node_type             1: CA
infiniband/mlx5_0/node_guid             0200:0000:0000:0001
infiniband/mlx5_0/device/modalias       pci:v000015B3d00001017sv000015B3sd00000001bc02sc07i00
infiniband/mlx5_0/ports/1/gids/0        fe80:0000:0000:0000:0200:0000:0000:0001
infiniband/mlx5_0/ports/1/pkeys/0       0xffff
EOF

FI_PROVIDER=verbs,forkverbs FI_PROVIDER_PATH=$FORKVERBS_BUILD/prov/forkverbs/.libs "$program"
