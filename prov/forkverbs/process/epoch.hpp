// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

namespace forkverbs::process {

// Tells a process from each of its ancestors, even one with the same PID. Never zero.
using Epoch = uint64_t;

struct Identity {
  pid_t pid;
  Epoch epoch;
  auto operator<=>(const Identity&) const = default;
};

namespace detail {

// Lives in a page that a child reads as zero, however it was forked.
extern constinit std::atomic<Epoch>* epoch_word [[gnu::visibility("hidden")]];

}  // namespace detail

// The check on every call. False in a child, even before it has an epoch of its own.
inline bool is_current(Epoch epoch) noexcept {
  return detail::epoch_word->load(std::memory_order_relaxed) == epoch;
}

// Installs the fork handlers at the first call. In a child that no handler of ours has reached, it does
// the handler's work. Call it before taking any lock, since that lock may have been inherited held.
Epoch current_epoch() noexcept;

Identity current_identity() noexcept;

// What the memory folder does around a fork that runs handlers. All three run with every lock held.
// `child` runs before anything else of ours, when the heap may still have holes.
struct ForkHooks {
  void (*prepare)() noexcept;
  void (*parent)() noexcept;
  void (*child)() noexcept;
};

void set_fork_hooks(const ForkHooks& hooks) noexcept;

}  // namespace forkverbs::process
