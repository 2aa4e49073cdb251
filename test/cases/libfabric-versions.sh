#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 6.12
# full-runs-on: 6.1
# time-limit: 240
# The one binary on later versions of libfabric. The other cases use the system's.
. "$(dirname "$0")/lib/alias.sh"

readonly api_tests=$FORKVERBS_BUILD/test/device/discovery_tests
need "$api_tests"

works_on() {
  use_libfabric "$1"
  "$api_tests" --gtest_brief=1 --gtest_filter='*Names*:*Layering*:*CarriesData'
  alias_answers
  mixed_pingpong as_stock as_alias msg 4096
}

for version in "${LATER_LIBFABRICS[@]}"; do
  step "libfabric $version" works_on "$version"
done
finish
