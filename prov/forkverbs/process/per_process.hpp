// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <cstddef>
#include <new>

#include "process/epoch.hpp"

namespace forkverbs::process {

// A global of which each process has its own. A child gets a new one, and its parent's is abandoned
// unread. It has no destructor, because the provider can be called after static destruction.
// The caller serialises access.
template <class T>
class PerProcess {
 public:
  T& get() noexcept {
    if (const Epoch now = current_epoch(); epoch_ != now) [[unlikely]] {
      new (storage_.data()) T{};
      epoch_ = now;
    }
    return *std::launder(reinterpret_cast<T*>(storage_.data()));
  }

 private:
  alignas(T) std::array<std::byte, sizeof(T)> storage_{};
  Epoch epoch_ = 0;
};

// Remembers which process made something.
class Origin {
 public:
  bool is_inherited() const noexcept { return !is_current(epoch_); }

 private:
  Epoch epoch_ = current_epoch();
};

}  // namespace forkverbs::process
