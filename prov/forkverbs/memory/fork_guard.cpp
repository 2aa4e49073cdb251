// SPDX-License-Identifier: BSD-2-Clause
#include "memory/fork_guard.hpp"

#include <sys/mman.h>

#include "memory/address_space.hpp"

namespace forkverbs::memory {
namespace {

struct ForkTracker {
  ForkAdvice advice;
  IntervalTracker tracker{advice};
};

constinit process::PerProcess<ForkTracker> own_tracker;

int advise(Range pages, int advice) noexcept {
  if (madvise(pages.data(), pages.size(), advice) == 0) return 0;
  // Kernels report vm.max_map_count with either code, and use ENOMEM for an unmapped page as well.
  const int error = errno;
  if (error == ENOMEM && !is_fully_mapped(pages)) return EFAULT;
  return error == EAGAIN ? ENOMEM : error;
}

}  // namespace

int ForkAdvice::mark(Range pages) noexcept {
  return advise(pages, MADV_DONTFORK);
}

int ForkAdvice::unmark(Range pages) noexcept {
  return advise(pages, MADV_DOFORK);
}

Range ForkAdvice::widen(Range pages) noexcept {
  return round_to_own_pages(pages);
}

IntervalTracker& fork_tracker() noexcept {
  const TrackerSection section;
  return own_tracker.get().tracker;
}

}  // namespace forkverbs::memory
