# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Reads the "# key: value" lines at the top of a case.

# case_header CASE KEY
case_header() {
  local line
  while IFS= read -r line && [[ $line == '#'* || -z $line ]]; do
    if [[ $line == "# $2: "* ]]; then
      echo "${line#*: }"
      return
    fi
  done <"$FORKVERBS_SOURCE/test/cases/$1.sh"
}

# case_time_limit CASE: in seconds. FORKVERBS_TEST_SLOWDOWN stretches it for a slow or busy machine.
case_time_limit() {
  local limit full_limit
  limit=$(case_header "$1" time-limit)
  limit=${limit:-120}
  if [[ ${FORKVERBS_TEST_FULL:-0} == 1 ]]; then
    full_limit=$(case_header "$1" full-time-limit)
    limit=${full_limit:-$((limit * 10))}
  fi
  echo $((limit * ${FORKVERBS_TEST_SLOWDOWN:-1}))
}
