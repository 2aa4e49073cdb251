#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 5.10 6.1
# time-limit: 240
# The alias stands in for the stock provider, against stock peers in both directions.
. "$(dirname "$0")/lib/alias.sh"

alias_answers
for pair in 'as_stock as_alias' 'as_alias as_stock'; do
  read -r server client <<<"$pair"
  step "msg, server $server" mixed_pingpong "$server" "$client" msg 4096
  step "dgram, server $server" mixed_pingpong "$server" "$client" dgram 1024
  # One size is eager and the other a rendezvous, which reads through the peer's keys.
  FI_OFI_RXM_USE_SRX=0 step "rdm, server $server" mixed_pingpong "$server" "$client" rdm 1024 -m tagged
  FI_OFI_RXM_USE_SRX=1 step "rdm with SRX, server $server" mixed_pingpong "$server" "$client" rdm 262144
done
finish
