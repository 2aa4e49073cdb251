#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# runs-on: 5.10
# full-runs-on: 6.1 6.12 7.3
# fi_forkverbs_check passes a sound machine, and names the cure for each fault.
. "$(dirname "$0")/lib/case.sh"

need_guest
readonly tool=$FORKVERBS_BUILD/tools/fi_forkverbs_check

# says STATUS TEXT COMMAND...
says() {
  local output status=0
  output=$("${@:3}" 2>&1) || status=$?
  echo "$output"
  ((status == $1)) || fail "its status is $status, not $1"
  [[ $output == *"$2"* ]] || fail "it does not say: $2"
}

as_user_with_little_locked_memory() {
  ulimit -l 64
  as_user "$tool"
}

without_devices() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  unshare --mount sh -c 'mount -t tmpfs none /sys/class/infiniband && exec "$0" --json' "$tool"
}

# As an installation in a prefix that libfabric does not know.
mkdir -p "$TMPDIR/bin" "$TMPDIR/lib/libfabric"
cp "$tool" "$TMPDIR/bin"
cp "$FI_PROVIDER_PATH/libforkverbs-fi.so" "$TMPDIR/lib/libfabric"
export FI_PROVIDER_PATH=$TMPDIR/lib/libfabric

step "all is well" says 0 "rxe0 (rdm): parent and child both moved checked data" "$tool"
step "the alias" says 0 "rxe0 (rdm): parent and child both moved checked data" \
  env FI_PROVIDER_PATH="$FORKVERBS_BUILD/prov/forkverbs/as-verbs/.libs:$FI_PROVIDER_PATH" \
  FI_PROVIDER='verbs;ofi_rxm' "$tool"
mkdir "$TMPDIR/copies"
cp -L "$FORKVERBS_BUILD"/prov/forkverbs/as-verbs/.libs/*-fi.so "$TMPDIR/copies"
FI_UNIVERSE_SIZE=4 step "the alias's link has become a copy" says 0 "make librxm-fi.so a symbolic link" \
  env FI_PROVIDER_PATH="$TMPDIR/copies" "$tool"
step "the plugin is not on the path" says 1 "Cure: export FI_PROVIDER_PATH=$FI_PROVIDER_PATH" \
  env -u FI_PROVIDER_PATH "$TMPDIR/bin/${tool##*/}"
step "another provider is chosen" says 1 "Cure: export FI_PROVIDER=forkverbs" env FI_PROVIDER=tcp "$tool"
step "too little locked memory" says 1 "Cure: raise ulimit -l" as_user_with_little_locked_memory
step "no device" says 1 '"finding": "there is no RDMA device", "cure": "load the NIC' without_devices
step "a wrong option" says 2 "unknown option '--jsno'" "$tool" --jsno
finish
