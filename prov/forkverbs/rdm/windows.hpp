// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <list>

#include "core/domain.hpp"

namespace forkverbs::rdm {

// One link's type 2 memory windows. Each lets that link's peer read one buffer, until its transfer ends.
// Soft-RoCE cannot destroy a queue pair that has a window bound, so they belong to the link, and go first.
class Windows {
  using List = std::list<verbs::MemoryWindow>;

 public:
  using Window = List::iterator;

  // The longest buffer that mlx5 binds.
  static constexpr size_t max_length = size_t{1} << 31;

  // An unbound window. Nothing if the device or the host has run out.
  std::optional<Window> take(core::Domain& domain) noexcept {
    if (free_.empty() && !catching([&] { return allocate(domain); })) return std::nullopt;
    lent_.splice(lent_.begin(), free_, free_.begin());
    return lent_.begin();
  }

  // A window that the peer has not invalidated is destroyed, which ends it as surely.
  void give_back(Window window, std::optional<uint32_t> invalidated_key) noexcept {
    constexpr size_t most_free = 64;
    if (*window && invalidated_key == (*window)->rkey && free_.size() < most_free) {
      free_.splice(free_.begin(), lent_, window);
    } else {
      lent_.erase(window);
    }
  }

  // Those that are lent must still be given back.
  void end_all() noexcept {
    free_.clear();
    for (verbs::MemoryWindow& window : lent_) window.reset();
  }

 private:
  Status allocate(core::Domain& domain) {
    verbs::MemoryWindow window;
    FV_TRY_ASSIGN(window, domain.pd().create_window());
    free_.push_back(std::move(window));
    return {};
  }

  List free_;
  List lent_;
};

}  // namespace forkverbs::rdm
