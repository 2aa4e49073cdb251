// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/interval_tracker.hpp"

namespace forkverbs::memory {

// Marks pages with MADV_DONTFORK, so that a fork cannot move them from under the NIC.
class ForkAdvice final : public Marker {
 public:
  // EFAULT if part of the range is not mapped.
  int mark(Range pages) noexcept override;
  int unmark(Range pages) noexcept override;
  Range widen(Range pages) noexcept override;
};

// The pages that this process withholds from a fork. A child's starts empty.
IntervalTracker& fork_tracker() noexcept;

using ForkGuard = IntervalTracker::Hold;

}  // namespace forkverbs::memory
