# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# How test/guest/run starts QEMU.

# Everything that costs emulated time and that no test needs is off.
readonly kernel_arguments=(console=ttyS0 quiet panic=-1 oops=panic reboot=t mitigations=off nokaslr
  no_timer_check tsc=reliable nowatchdog cryptomgr.notests init_on_alloc=0 audit=0 lsm=capability
  random.trust_cpu=on transparent_hugepage=madvise
  rcupdate.rcu_expedited=1 rcupdate.rcu_cpu_stall_suppress=1)

# flock wakes its waiters in no order, which starves some. So each process locks a ticket of its own,
# swaps it for the last one in line, and waits for that one's owner. The caller closes $ticket.
wait_in_line() {
  local last=$FORKVERBS_CACHE/slot-ticket.lock mine swap ahead
  mine=$(mktemp "$last.XXXXXX")
  exec {ticket}>"$mine" {swap}>"$FORKVERBS_CACHE/slot-swap.lock"
  flock "$ticket"
  flock "$swap"
  exec {ahead}>>"$last"
  mv "$mine" "$last"
  exec {swap}>&-
  flock "$ahead"
  exec {ahead}>&-
}

# Waits until this process holds COUNT of the machine's guest slots. The queue lock keeps two
# processes from each holding half of what they need.
take_slots() {
  local wanted=$1 slots=${FORKVERBS_GUEST_SLOTS:-2} ticket queue slot lock
  ((wanted <= slots)) || die "$wanted guests do not fit in FORKVERBS_GUEST_SLOTS=$slots"
  wait_in_line
  exec {queue}>"$FORKVERBS_CACHE/slot-queue.lock"
  flock "$queue"
  for ((slot = 0; wanted > 0; slot = (slot + 1) % slots)); do
    exec {lock}>"$FORKVERBS_CACHE/slot-$slot.lock"
    if flock -w 0.5 "$lock"; then wanted=$((wanted - 1)); else exec {lock}>&-; fi
  done
  exec {queue}>&- {ticket}>&-
}

# write_initramfs KERNEL JOB
write_initramfs() {
  mkdir -p "$2/initramfs.d/bin"
  cp "$(command -v busybox)" "$2/initramfs.d/bin"
  cp "$FORKVERBS_SOURCE/test/guest/init" "$2/initramfs.d"
  (cd "$2/initramfs.d" && find . | cpio --quiet -o -H newc) | cat "$1/modules.cpio" - >"$2/initramfs"
}

# share_options TAG PATH [,OPTION]: adds a 9p share to the caller's options.
share_options() {
  options+=(-virtfs "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap${3:-}")
}

# start_qemu SECONDS ACCELERATOR KERNEL JOB OPTION...: starts a machine in the background.
start_qemu() {
  local seconds=$1 accelerator=$2 kernel=$3 job=$4
  # Without AVX and fast-string flags, libraries pick the copy loops that QEMU emulates best.
  # RDRAND seeds the kernel at boot; without it, getrandom() blocks for seconds on Linux 5.10.
  local processor=Nehalem,+rdtscp,+rdrand
  [[ $accelerator == tcg ]] || processor=host
  timeout --foreground -k 5 "$seconds" qemu-system-x86_64 -accel "$accelerator" -cpu "$processor" \
    -machine pc,i8042=off -bios qboot.rom -nodefaults -no-user-config -nic none -display none -no-reboot \
    -chardev "file,id=console,path=$job/console,append=on" -serial chardev:console \
    -kernel "$kernel/vmlinux" -initrd "$job/initramfs" -append "${kernel_arguments[*]}" \
    "${@:5}" </dev/null >>"$job/console" 2>&1 &
}

# /dev/kvm can exist and still hang, so KVM must first take a kernel as far as its search for a root.
kvm_works() {
  local kernel=$1 trial=$2/trial
  [[ -w /dev/kvm ]] || return 1
  mkdir "$trial"
  cpio --quiet -o -H newc </dev/null >"$trial/initramfs"
  start_qemu 10 kvm "$kernel" "$trial" -m 512 -smp 2
  wait $! && grep -q 'Unable to mount root' "$trial/console"
}

# choose_accelerator KERNEL SCRATCH: prints kvm or tcg.
choose_accelerator() {
  local verdict=$FORKVERBS_CACHE/accelerator
  if [[ ! -s $verdict ]]; then
    if kvm_works "$@"; then echo kvm; else echo tcg; fi >"$verdict.$$"
    mv "$verdict.$$" "$verdict"
  fi
  cat "$verdict"
}
