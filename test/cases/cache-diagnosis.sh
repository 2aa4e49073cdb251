#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 7.3
# full-runs-on: 6.1 6.12
# Where registrations are not cached, the log and fi_forkverbs_check both say so, and give the true reason.
. "$(dirname "$0")/lib/case.sh"

need_guest
readonly tool=$FORKVERBS_BUILD/tools/fi_forkverbs_check
readonly other_processor=$FORKVERBS_BUILD/test/cross/.libs/no_write_protection.so
need "$tool" "$other_processor"

# both_say LOG_PATTERN TOOL_PATTERN [VARIABLE=VALUE...]
both_say() {
  local output
  output=$(env FI_LOG_LEVEL=info FI_LOG_PROV=forkverbs "${@:3}" "$tool" 2>&1) || fail "$output"
  grep -i cache <<<"$output" | sort -u
  grep -q "^libfabric.*$1" <<<"$output" || fail "the log does not say: $1"
  grep -v '^libfabric' <<<"$output" | tr -s '\n ' ' ' | grep -q "$2" || fail "the tool does not say: $2"
  ! grep -E 'allow (the )?userfaultfd|use a kernel' <<<"$output" || fail "that cure does not help"
}

readonly reason='userfaultfd has no write protection'
step "a kernel that clears the feature's bit" both_say "cache is off: .*$reason" "off.* $reason" \
  LD_PRELOAD="$other_processor"
step "a kernel that refuses the feature" both_say "cache is off: .*$reason" "off.* $reason" \
  LD_PRELOAD="$other_processor" USERFAULTFD_REFUSES=1
if printf '%s\n' 6.13 "$(uname -r)" | sort -VC; then
  step "a kernel with guard regions" both_say 'only huge pages are cached' 'only for huge pages'
fi
finish
