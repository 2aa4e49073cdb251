#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.1+6.12
# time-limit: 400
# own-boot: yes
# A link that drops packets, a link that is cut and comes back, and an interface that goes down.
. "$(dirname "$0")/lib/case.sh"

need_guest
tests=$FORKVERBS_BUILD/test/faults/fault_tests
# The kernel takes 100 s to give up on a MSG connection to a silent host.
cuts=('cut/[eirl]*' "$(sized 'cut/connecting/rdm/*' 'cut/connecting/*')")
# Every scenario has a peer of its own over there, found by its place in the list.
on-peer "$tests" -P -p 7100 'lossy/*' &
on-peer "$tests" -P -p 7200 "${cuts[@]}" &
on-peer "$tests" -P -p 7300 'downed/*' &

netem='tc qdisc add dev d0 root netem'
mend='tc qdisc del dev d0 root'
step "packet loss" "$tests" -t 60 -p 7100 -c "$netem loss 2% && on-peer $netem loss 2%" -c "$mend && on-peer $mend" \
  'lossy/*'
step "the other host is cut off, and returns" "$tests" -t 150 -p 7200 -c "on-peer $netem loss 100%" -c "on-peer $mend" "${cuts[@]}"
# Our own, since QEMU 7.2 stops this guest once the other has stopped reading its cable.
step "the interface goes down" "$tests" -t 150 -p 7300 -c "$netem loss 100%" -c "ip link set d0 down" 'downed/*'
finish
