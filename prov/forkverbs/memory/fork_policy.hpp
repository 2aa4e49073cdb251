// SPDX-License-Identifier: BSD-2-Clause
#pragma once

namespace forkverbs::memory {

// Chooses how registered memory is carried across a fork. Call it once the settings are read.
// It opens no device and starts no thread.
void start() noexcept;

// What the kernel says of itself, whatever the fork mode.
bool kernel_copies_on_fork() noexcept;

// Whether we keep registered pages out of a fork with MADV_DONTFORK, and copy them for the child.
bool is_advising() noexcept;

// Whether libibverbs' own tracking is on, so that it advises whatever we register.
bool foreign_tracking_active() noexcept;

}  // namespace forkverbs::memory
