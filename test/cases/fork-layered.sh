#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# full-runs-on: 6.1 6.12
# time-limit: 400
# Under ofi_rxm, a child opens new endpoints and sees its memory.
# shellcheck source=test/cases/lib/fork-suite.sh
. "$(dirname "$0")/lib/fork-suite.sh"

run_suite 'forkverbs;ofi_rxm' rdm --no-inherit -t new/four-children -t new/child-calls-exit -t kind/fork \
  -t kind/system -t memory/heap -t memory/huge-pages -t memory/sent-buffer
finish
