#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 400
# The fork suite on the ConnectX model, for each type of endpoint.
# shellcheck source=test/cases/lib/case.sh
. "$(dirname "$0")/lib/case.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

need "$FORKVERBS_BUILD/fabtests/fork/fi_forkverbs_fork"

count_on_model fork_suite rdm
count_on_model CONNECTX_COPY_ON_FORK=0 CONNECTX_LINK=roce fork_suite msg
if [[ ${FORKVERBS_TEST_FULL:-0} == 0 ]]; then
  count_on_model fork_suite dgram -t 'new/*' -t 'inherit/*'
else
  count_on_model fork_suite msg
  count_on_model fork_suite dgram
  for type in rdm dgram; do count_on_model CONNECTX_COPY_ON_FORK=0 CONNECTX_LINK=roce fork_suite "$type"; done
fi
finish
