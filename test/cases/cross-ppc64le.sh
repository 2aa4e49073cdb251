#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# full-runs-on: host
# time-limit: 1800
# full-time-limit: 1800
# The project builds for ppc64le, and its unit tests pass there: under qemu-user, and under Debian's kernel,
# which has 64 KiB pages.
# shellcheck source=test/cases/lib/cross.sh
. "$(dirname "$0")/lib/cross.sh"

# shellcheck source=test/guest/qemu.sh
. "$FORKVERBS_SOURCE/test/guest/qemu.sh"

readonly console=$TMPDIR/console

write_root() {
  mkdir -p "$1"/{bin,lib64,proc,sys,dev,tmp}
  cp "$libraries/bin/busybox" "$FORKVERBS_BUILD"/{"$unit_tests",tools/fi_forkverbs_check} "$1/bin"
  cp -P "/usr/$triplet"/lib/{ld64,lib{c,m,gcc_s,stdc++,atomic}}.so.* "$libraries"/{,usr/}lib/"$triplet"/*.so.* "$1/lib64"
  cp test/cross/init "$1"
}

boot() {
  have qemu-system-ppc64 || missing qemu-system-ppc64 --cross
  write_root "$TMPDIR/root"
  (cd "$TMPDIR/root" && find . | cpio --quiet -o -H newc) >"$TMPDIR/initramfs"
  take_slots 1
  # QEMU's own firmware interface saves the half minute that SLOF would take.
  qemu-system-ppc64 -machine pseries,x-vof=on -cpu power9 -m 2048 -nodefaults -no-user-config -nic none \
    -display none -no-reboot -serial "file:$console" -kernel "$libraries/boot/vmlinux" -initrd "$TMPDIR/initramfs" \
    -append 'console=hvc0 quiet panic=-1' </dev/null 2>&1 | { grep -v "TCG doesn't support" || true; }
  cat "$console"
}

# console_says PATTERN
console_says() {
  tr -s '\r\n ' ' ' <"$console" | grep -q -- "$1" || fail "the guest did not say: $1"
}

build_for ppc64el powerpc64le-linux-gnu
check_under qemu-ppc64le
step "booting Debian's kernel" boot
step "unit tests with 64 KiB pages" console_says 'KernelPageSize: 64 kB .* unit tests ended with status 0'
step "fi_forkverbs_check says that there is no cache" console_says 'off because userfaultfd has no write protection'
finish
