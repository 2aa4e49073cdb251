#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 300
# Every GoogleTest program in test/unit. They need no RDMA device.
. "$(dirname "$0")/lib/case.sh"

mapfile -t programs < <(find "$FORKVERBS_BUILD/test/unit" -maxdepth 1 -type f -executable | sort)
((${#programs[@]} > 0)) || missing "GoogleTest"
status=0
for program in "${programs[@]}"; do
  "$program" || status=1
done
exit "$status"
