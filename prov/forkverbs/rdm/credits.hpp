// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <utility>

#include "rdm/wire.hpp"

namespace forkverbs::rdm {

// One end of a link's flow control. Each request costs a credit, which comes back in any later frame.
class Credits {
 public:
  // There is nothing to spend before the link is established.
  void open() noexcept { available_ = wire::window; }

  bool can_spend() const noexcept { return available_ != 0; }
  void spend() noexcept { --available_; }

  // Accounts for an arriving frame. False if the peer has overdrawn, or gives back more than it got.
  [[nodiscard]] bool admit(bool is_request, uint16_t returned) noexcept {
    const uint32_t available = available_ + returned;
    const uint32_t owed = owed_ + (is_request ? 1 : 0);
    if (available > wire::window || owed > wire::window) [[unlikely]]
      return false;
    available_ = available;
    owed_ = owed;
    return true;
  }

  // Whether what we owe is worth a frame of its own.
  bool should_return() const noexcept { return owed_ >= wire::window / 2; }

  // For the header of a frame that is about to go.
  uint16_t take_owed() noexcept { return static_cast<uint16_t>(std::exchange(owed_, 0)); }

 private:
  uint32_t available_ = 0;
  uint32_t owed_ = 0;
};

}  // namespace forkverbs::rdm
