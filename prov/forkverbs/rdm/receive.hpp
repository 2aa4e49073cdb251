// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/transmit.hpp"

// Takes the application's receives.
namespace forkverbs::rdm {

// Peeks, claims and multi-receive buffers.
inline constexpr uint64_t special_receive_flags = FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV;

ssize_t post_receive(Engine& engine, const core::Message& request, fi_addr_t source) noexcept;

// The short way for one buffer, when no message is waiting. False, with nothing changed, for any other case.
[[gnu::always_inline]] inline bool post_fast(Engine& engine, Inbox& inbox, const core::Message& request,
                                                fi_addr_t source) noexcept {
  if ((request.flags & special_receive_flags) != 0 || request.iov[0].iov_base == nullptr ||
      !is_current(request.descriptor(0)) || engine.receiver.has_waiting(request.flags)) [[unlikely]] {
    return false;
  }
  return inbox.post_fast(request, Pattern::of(source, request.tag, request.ignore));
}

}  // namespace forkverbs::rdm
