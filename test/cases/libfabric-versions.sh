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
  export LD_LIBRARY_PATH=$FORKVERBS_CACHE/libfabric-$1/lib
  [[ -e $LD_LIBRARY_PATH/libfabric.so.1 ]] || missing "libfabric $1, which micromamba installs from conda-forge,"
  fi_info --version | grep "^libfabric: $1\."
  "$api_tests" --gtest_brief=1 --gtest_filter='*Names*:*Layering*:*CarriesData'
  alias_answers
  mixed_pingpong as_stock as_alias msg 4096
}

for version in "${LATER_LIBFABRICS[@]}"; do
  step "libfabric $version" works_on "$version"
done
finish
