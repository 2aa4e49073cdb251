#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: host
# The provider's folders depend one way, and only process/ asks which process it is in.
. "$(dirname "$0")/lib/case.sh"

# Folders of equal rank may not include each other.
readonly ranks='base=1 process=2 verbs=3 memory=4 core=5 transport=6 match=6 protocol=7 msg=8 dgram=8 rdm=8 provider=9'

# Prints each include under the current folder that goes against the order.
wrong_includes() {
  grep -rnE --include='*.[ch]pp' --include='*.[ch]' '^#\s*include\s*"[^"]*/' . | awk -v ranks="$ranks" '
    BEGIN { n = split(ranks, word, /[ =]/); for (i = 1; i < n; i += 2) rank[word[i]] = word[i + 1] }
    {
      split($0, path, "/"); from = path[2]
      split($0, quoted, "\""); split(quoted[2], path, "/"); to = path[1]
      if (!(from in rank) || to ~ /^\./ || (to in rank && to != from && rank[to] >= rank[from])) print
    }'
}

includes_are_in_order() {
  cd "$FORKVERBS_SOURCE/prov/forkverbs"
  local wrong
  wrong=$(wrong_includes)
  [[ -z $wrong ]] || fail "these includes go against the order ($ranks):"$'\n'"$wrong"
}

wrong_includes_are_seen() {
  cd "$(mktemp -d)"
  mkdir core msg
  printf '#include "%s"\n' base/a.hpp core/a.hpp transport/a.hpp ../rdm/a.hpp >core/a.cpp
  printf '#include "%s"\n' transport/a.hpp rdm/a.hpp >msg/a.cpp
  diff <(wrong_includes | cut -d : -f 1,2 | sort) <(printf '%s\n' ./core/a.cpp:{3,4} ./msg/a.cpp:2)
}

only_process_knows_the_process() {
  cd "$FORKVERBS_SOURCE/prov/forkverbs"
  if grep -rnE --include='*.[ch]pp' --exclude-dir=process '^[^/]*\b(getpid|pthread_atfork|getaddrinfo)\s*\(' .; then
    fail "only process/ may call these"
  fi
}

step "includes follow the folder order" includes_are_in_order
step "a wrong include would be seen" wrong_includes_are_seen
step "only process/ calls getpid, pthread_atfork or getaddrinfo" only_process_knows_the_process
finish
