#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: host
# time-limit: 1800
# full-time-limit: 1800
# The project builds for aarch64, and its unit tests pass there.
# shellcheck source=test/cases/lib/cross.sh
. "$(dirname "$0")/lib/cross.sh"

build_for arm64 aarch64-linux-gnu
check_under qemu-aarch64
finish
