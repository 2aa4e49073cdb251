#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 600
# The direct mlx5 path writes what libmlx5 would, and passes the tests that the portable path passes.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "$0")/lib/case.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

need "$FORKVERBS_BUILD"/{test/mlx5/direct_tests,test/device/rdm_tests,fabtests/fork/fi_forkverbs_fork}

# advises TEXT [VARIABLE=VALUE...]
advises() {
  local output
  output=$(env "${@:2}" "$FORKVERBS_BUILD/tools/fi_forkverbs_check") || true
  echo "$output"
  [[ $output == *"$1"* ]] || fail "it does not say: $1"
}

count_on_model "$FORKVERBS_BUILD/test/mlx5/direct_tests"
step "fi_forkverbs_check says to turn it on" on_model advises 'set FI_FORKVERBS_MLX5_DIRECT=1 to use it'
step "and to leave it off where it fails" on_model 'CONNECTX_INJECT=accept:port-down' \
  advises 'leave FI_FORKVERBS_MLX5_DIRECT unset' FI_FORKVERBS_PEER_TIMEOUT=1

export FI_FORKVERBS_MLX5_DIRECT=1
count_on_model test/cases/rdm.sh
count_on_model fork_suite rdm
step "hundreds of peers, on several CQs" on_model "$FORKVERBS_BUILD/test/device/rdm_tests" --gtest_filter='HundredsOfPeers.*'
if [[ ${FORKVERBS_TEST_FULL:-0} == 1 ]]; then
  count_on_model CONNECTX_COPY_ON_FORK=0 CONNECTX_LINK=roce fork_suite rdm
  count_on_model MLX5_CQE_SIZE=128 test/cases/rdm.sh
  step "killed, slow and restarting peers" on_model test/cases/faults.sh
  step "bad peers" on_model test/cases/bad-peers.sh
fi
finish
