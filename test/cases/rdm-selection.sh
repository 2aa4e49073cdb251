#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1
# FI_PROVIDER=forkverbs puts native RDM first, and ofi_rxm can still be had by name.
. "$(dirname "$0")/lib/case.sh"

need fi_info

# first_is PROVIDER COMMAND...
first_is() {
  local found
  found=$("${@:2}" -t FI_EP_RDM | sed -n '1s/^provider: //p')
  [[ $found == "$1" ]] || fail "the first RDM entry is '$found', not '$1'"
}

step "the variable alone" first_is forkverbs env FI_PROVIDER=forkverbs fi_info
step "the hint alone" first_is forkverbs env -u FI_PROVIDER fi_info -p forkverbs
step "ofi_rxm in the variable" first_is 'forkverbs;ofi_rxm' env 'FI_PROVIDER=forkverbs;ofi_rxm' fi_info
step "ofi_rxm as a hint" first_is 'forkverbs;ofi_rxm' env -u FI_PROVIDER fi_info -p 'forkverbs;ofi_rxm'
finish
