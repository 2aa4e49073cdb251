// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/fork_guard.hpp"

namespace forkverbs::memory {

// Chooses how registered memory is carried across a fork. Call it once the settings are read.
// It opens no device and starts no thread.
void start() noexcept;

// What the kernel says of itself, whatever the fork mode.
bool kernel_copies_on_fork() noexcept;

// Whether the fork mode has us withhold registered pages from a fork, and carry them to the child.
bool is_advising() noexcept;

// Whether libibverbs' own tracking is on, so that it advises whatever we register.
// As after any registration, it is then too late for ibv_fork_init, so the answer is final.
bool foreign_tracking_active() noexcept;

// Whether registered pages keep MADV_DONTFORK, be it for our sake or for libibverbs'.
bool withholds_pages() noexcept;

// Protects memory that is about to be registered. The guard is empty if nobody is going to advise it.
// libibverbs' own advice would fail on part of a huge page, were that page not advised already.
Result<ForkGuard> guard_from_fork(Range bytes) noexcept;

// Call it before opening any device. A driver's first allocation makes it too late for all the others.
void prepare_for_drivers() noexcept;

// For a driver that keeps its queues in memory that we cannot see.
void protect_driver_memory(const char* device_name) noexcept;

}  // namespace forkverbs::memory
