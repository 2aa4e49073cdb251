#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# full-runs-on: 6.1 6.12 siw
# time-limit: 240
# A user who may lock only 8 MiB sends 64 MiB, from a parent and from its child.
. "$(dirname "$0")/lib/case.sh"

program=$FORKVERBS_BUILD/test/device/rdm_tests
need_guest
need "$program" setpriv
ulimit -l 8192
as_user "$program" --gtest_filter='LowLockedMemory.*'
