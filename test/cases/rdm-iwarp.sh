#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: siw
# time-limit: 400
# The RDM tests on iWARP, under the rules that siw does not enforce; see test/quirks/picky_iwarp.c.
. "$(dirname "$0")/lib/case.sh"

readonly driver=$FORKVERBS_BUILD/test/quirks/.libs/picky_driver.so
need_guest
need "$driver"
FORKVERBS_TEST_OWN_QUEUES=1 FORKVERBS_TEST_LOSSY_INTERFACE=lo LD_PRELOAD=$driver test/cases/rdm.sh
