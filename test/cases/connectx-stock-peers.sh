#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# time-limit: 300
# Native RDM endpoints talk to the stock verbs;ofi_rxm, on the ConnectX model.
# shellcheck source=test/cases/lib/stock-peers.sh
. "$(dirname "$0")/lib/stock-peers.sh"
# shellcheck source=test/cases/lib/connectx.sh
. "$(dirname "$0")/lib/connectx.sh"

readonly messages=(-t sizes -t unexpected -t pieces -t inject -t truncation -t multi-receive)

# pairing LIBFABRIC [VARIABLE=VALUE...] -- ARGUMENT...: the variables hold for every process.
pairing() {
  local variables=()
  use_libfabric "$1"
  while shift && [[ $1 != -- ]]; do variables+=("$1"); done
  on_model "${variables[@]}" "$stock_peers" "${@:2}"
}

# Without SRX, ofi_rxm counts credits.
for version in system "${LATER_LIBFABRICS[-1]}"; do
  step "the alias, libfabric $version, SRX" pairing "$version" FI_OFI_RXM_USE_SRX=1 -- alias stock
  step "the alias, libfabric $version, credits" pairing "$version" FI_OFI_RXM_USE_SRX=0 -- alias stock
  step "rendezvous by writes, libfabric $version" pairing "$version" FI_OFI_RXM_USE_RNDV_WRITE=1 -- \
    -t sizes -t unexpected -t pieces -t multi-receive alias stock
done
step "our own name" pairing system CONNECTX_LINK=roce -- forkverbs stock
for size in 1024 40000 70000; do
  step "buffers of $size bytes" pairing system "FI_OFI_RXM_BUFFER_SIZE=$size" -- "${messages[@]}" alias stock
done
step "no segments" pairing system FI_OFI_RXM_SAR_LIMIT=16384 -- "${messages[@]}" alias stock
step "buffer sizes that differ" on_model warns 'verbs:.*FI_OFI_RXM_BUFFER_SIZE' -t refused \
  alias,FI_OFI_RXM_BUFFER_SIZE=4096 stock
step "a child that has not asked for its address" on_model warns fi_getname -t fork alias stock
for shm in 0 1; do
  step "one key for both kinds of peer, SHM=$shm" pairing system "FI_FORKVERBS_SHM=$shm" -- -t one-key alias stock alias
  step "two aliases, SHM=$shm" pairing system "FI_FORKVERBS_SHM=$shm" -- \
    -t native-protocol -t either-calls -t crossed -t restart -t fork alias alias,FI_OFI_RXM_BUFFER_SIZE=4096
done
step "the alias and our own name" pairing system -- -t native-protocol -t either-calls -t crossed alias forkverbs
if [[ ${FORKVERBS_TEST_FULL:-0} == 1 ]]; then
  step "the control: stock on both sides" pairing system -- stock stock
  step "the direct path" pairing system FI_FORKVERBS_MLX5_DIRECT=1 -- alias stock
fi
finish
