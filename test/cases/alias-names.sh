#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# However a program asks, the alias lists what stock does, with native RDM in place of verbs;ofi_rxm.
# shellcheck source=test/cases/lib/alias.sh
. "$(dirname "$0")/lib/alias.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

# Prints each distinct provider, fabric, domain, type and protocol of RDM. ofi_rxd is left out, since its
# entries are those of our DGRAM endpoints.
listed() {
  { "$@" -t FI_EP_RDM 2>/dev/null || true; } | grep -v version: | paste - - - - - | sed '/ofi_rxd/d' | sort -u
}

lists_as_stock() {
  local name
  [[ $(listed as_stock fi_info) == *'verbs;ofi_rxm'*mlx5_0* ]] || fail "stock does not see the model"
  diff <(listed as_stock fi_info) <(listed as_alias fi_info)
  for name in verbs 'verbs;ofi_rxm' ofi_rxm 'tcp;ofi_rxm' ^verbs ^ofi_rxm; do
    diff <(listed as_stock fi_info -p "$name") <(listed as_alias fi_info -p "$name") || fail "the hint $name"
  done
  for name in verbs 'verbs;ofi_rxm,tcp;ofi_rxm' tcp ^verbs '^verbs;ofi_rxm' ^tcp; do
    diff <(FI_PROVIDER=$name listed as_stock fi_info) <(FI_PROVIDER=$name listed as_alias fi_info) ||
      fail "FI_PROVIDER=$name"
  done
}

# fi_fabric would open an entry of ofi_rxm over our MSG endpoints as a native one.
lists_only_native_rdm() {
  alias_answers
  [[ $(as_alias fi_info -v -p ofi_rxm | awk '/mr_key_size/ { size = $2 } /prov_name: verbs/ { print size }' |
    sort -u) == 8 ]]
}

tcp_talks_to_stock() {
  as_alias pingpong_via as_stock 127.0.0.1 rdm 'tcp;ofi_rxm' 'tcp;ofi_rxm' 200000
}

on_libfabric() {
  use_libfabric "$1"
  on_model lists_as_stock
  on_model lists_only_native_rdm
  tcp_talks_to_stock
}

follows_rxm_settings() {
  local entry
  entry=$(FI_OFI_RXM_TX_SIZE=5000 FI_OFI_RXM_RX_SIZE=6000 FI_OFI_RXM_DATA_AUTO_PROGRESS=1 as_alias fi_info -v -p 'verbs;ofi_rxm')
  [[ $entry == *' size: 5000'*' size: 6000'*'progress: FI_PROGRESS_AUTO'*'mr_key_size: 8'* ]]
}

for version in system "${LATER_LIBFABRICS[@]}"; do
  step "libfabric: $version" on_libfabric "$version"
done
step "FI_OFI_RXM_* settings stand in for hints" on_model follows_rxm_settings
finish
