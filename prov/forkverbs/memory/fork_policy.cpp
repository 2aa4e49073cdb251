// SPDX-License-Identifier: BSD-2-Clause
#include "memory/fork_policy.hpp"

#include "base/settings.hpp"
#include "verbs/copy_on_fork.hpp"

namespace forkverbs::memory {
namespace {
constinit bool kernel_copies = false;
}  // namespace

void start() noexcept {
  kernel_copies = verbs::probe_copy_on_fork();
}

bool kernel_copies_on_fork() noexcept {
  return kernel_copies;
}

bool is_advising() noexcept {
  return false;
}

bool foreign_tracking_active() noexcept {
  return false;
}

}  // namespace forkverbs::memory
