#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: 6.1+6.12
# time-limit: 900
# own-boot: yes
# A link that drops packets, a host that vanishes and returns, and a link that goes down and comes up.
. "$(dirname "$0")/lib/case.sh"

need_guest
tests=$FORKVERBS_BUILD/test/faults/fault_tests
# Every scenario has a peer of its own over there, found by its place in the list.
on-peer "$tests" -P -p 7100 'lossy/*' &
on-peer "$tests" -P -p 7200 'cut/*' &

netem='tc qdisc add dev d0 root netem'
mend='tc qdisc del dev d0 root'
step "packet loss" "$tests" -t 60 -p 7100 -c "$netem loss 2% && on-peer $netem loss 2%" -c "$mend && on-peer $mend" \
  'lossy/*'
step "a host vanishes" "$tests" -t 120 -p 7200 -c "on-peer $netem loss 100%" -c "on-peer $mend" 'cut/*'
step "its link goes down" "$tests" -t 120 -p 7200 -c "on-peer ip link set d0 down" -c "on-peer ip link set d0 up" 'cut/*'
finish
