// SPDX-License-Identifier: BSD-2-Clause
#include "process/mutex.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

namespace forkverbs::process {
namespace {

// A futex is 32 bits wide, so waiters watch the half of the word that has the contended bit.
void futex(std::atomic<ThreadId>& word, int operation, uint32_t value) noexcept {
  constexpr size_t low_half = std::endian::native == std::endian::big ? sizeof word - sizeof value : 0;
  const int saved_errno = errno;
  syscall(SYS_futex, reinterpret_cast<char*>(&word) + low_half, operation, value, nullptr, nullptr, 0);
  errno = saved_errno;
}

}  // namespace

void Mutex::lock_slowly() noexcept {
  if (held_by_this_thread()) {
    ++reentries_;
    return;
  }
  for (;;) {
    ThreadId seen = word_.load(std::memory_order_relaxed);
    if (seen == 0) {
      // Others may still be asleep, so the next unlock must wake one.
      if (word_.compare_exchange_weak(seen, this_thread() | contended, std::memory_order_acquire)) return;
    } else if (word_.compare_exchange_weak(seen, seen | contended, std::memory_order_relaxed)) {
      futex(word_, FUTEX_WAIT_PRIVATE, static_cast<uint32_t>(seen | contended));
    }
  }
}

void Mutex::wake_one() noexcept {
  futex(word_, FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace forkverbs::process
