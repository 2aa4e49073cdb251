// SPDX-License-Identifier: BSD-2-Clause
// Lets a provider's registration cache work under Valgrind as it does on Linux 6.1, whatever the host runs.
// Unmapping memory that the cache watches would hang, since Valgrind runs one thread at a time, so
// scripts/bench leaves the caches on only for traffic that unmaps nothing.

#if __has_include(<valgrind/valgrind.h>)

#include <dlfcn.h>
#include <linux/userfaultfd.h>
#include <sys/syscall.h>
#include <valgrind/valgrind.h>

#include <cerrno>
#include <cstddef>

namespace {

constexpr int madv_guard_install = 102;

long (*next_syscall)(long, ...) = nullptr;

long open_userfaultfd(long /*thread*/, long flags) {
  return next_syscall(SYS_userfaultfd, flags | UFFD_USER_MODE_ONLY);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Valgrind refuses userfaultfd, so that one call is made outside it.
long syscall(long number, long a, long b, long c, long d, long e, long f) {
  if (next_syscall == nullptr)
    next_syscall = reinterpret_cast<decltype(next_syscall)>(dlsym(RTLD_NEXT, "syscall"));
  if (number != SYS_userfaultfd || RUNNING_ON_VALGRIND == 0) return next_syscall(number, a, b, c, d, e, f);
  return static_cast<long>(VALGRIND_NON_SIMD_CALL1(open_userfaultfd, a));
}

// forkverbs caches only huge pages if it finds the guard regions of Linux 6.13.
int madvise(void* start, size_t length, int advice) {
  if (advice == madv_guard_install && RUNNING_ON_VALGRIND != 0) return errno = EINVAL, -1;
  return static_cast<int>(
      syscall(SYS_madvise, reinterpret_cast<long>(start), static_cast<long>(length), advice, 0, 0, 0));
}
}
#pragma GCC visibility pop

#endif
