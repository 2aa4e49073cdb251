#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 5.10 6.1
# The example in C, which also uses the extension header.
. "$(dirname "$0")/lib/case.sh"

output=$("$FORKVERBS_BUILD/examples/fork_hello")
echo "$output"
[[ $output == "the parent got: hello from epoch 2, after 1 revival" ]] || fail "that is not the child's greeting"
