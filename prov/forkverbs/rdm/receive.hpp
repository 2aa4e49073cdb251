// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/transmit.hpp"

// Takes the application's receives.
namespace forkverbs::rdm {

// Peeks, claims and multi-receive buffers.
ssize_t post_special_receive(Engine& engine, const core::Message& request, const Pattern& pattern) noexcept;

[[gnu::always_inline]] inline ssize_t post_receive(Engine& engine, const core::Message& request,
                                                   fi_addr_t source) noexcept {
  if (request.iov.size() > max_parts || has_null_part(request.iov)) [[unlikely]]
    return -FI_EINVAL;
  for (size_t i = 0; i < request.iov.size(); ++i) {
    if (!is_usable(request.descriptor(i))) [[unlikely]]
      return -FI_EFAULT;
  }
  const Pattern pattern = Pattern::of(source, request.tag, request.ignore);
  if ((request.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV)) != 0) [[unlikely]]
    return post_special_receive(engine, request, pattern);

  Receive* receive = engine.inbox.accept(request, pattern);
  if (receive == nullptr) [[unlikely]]
    return -FI_ENOMEM;
  if (Arrival* arrival = engine.receiver.find(request.flags, pattern)) {
    engine.receiver.deliver(*arrival, receive);
    return 0;
  }
  return engine.inbox.post(*receive) ? 0 : -FI_EAGAIN;
}

}  // namespace forkverbs::rdm
