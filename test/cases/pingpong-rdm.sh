#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 5.10 6.1
# packets: 400
# fi_pingpong on native RDM endpoints.
. "$(dirname "$0")/lib/pingpong.sh"

step "untagged" pingpong rdm forkverbs forkverbs 4096
step "tagged" pingpong rdm forkverbs forkverbs 262144 -m tagged
finish
