#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# The plugins export fi_prov_ini alone, so none of our C++ can bind to a host program's, or it to ours.
. "$(dirname "$0")/lib/case.sh"

exports_one_symbol() {
  local symbols
  symbols=$(nm --dynamic --defined-only --without-symbol-versions "$FORKVERBS_BUILD/prov/forkverbs/$1" |
    awk '$2 != "A" { print $3 }')
  [[ $symbols == fi_prov_ini ]] || fail "$1 exports: $symbols"
}

step "the plugin" exports_one_symbol .libs/libforkverbs-fi.so
step "its alias" exports_one_symbol as-verbs/.libs/libverbs-fi.so
finish
