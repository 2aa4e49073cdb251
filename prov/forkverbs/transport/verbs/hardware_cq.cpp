// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/hardware_cq.hpp"

#include <algorithm>
#include <bit>

namespace forkverbs::transport {

HardwareCq::~HardwareCq() {
  const process::RdmaCoreSection section;
  cq_.reset();
  fd_.reset();
  channel_.reset();
}

Status HardwareCq::create(core::Domain& domain, size_t entries, bool with_fd, int vector) noexcept {
  const process::RdmaCoreSection section;
  ibv_context* context = domain.device().context();
  if (with_fd) {
    FV_TRY_ASSIGN(channel_, verbs::CompletionChannel::make("create a completion channel",
                                                           [=] { return ibv_create_comp_channel(context); }));
    FV_TRY(fd_.assign(channel_->fd));
    FV_TRY(fd_.make_nonblocking());
  }
  limit_ = static_cast<size_t>(domain.device().limits().max_cqe);
  vector = std::abs(vector % std::max(1, context->num_comp_vectors));
  const int size = static_cast<int>(std::clamp<size_t>(entries, 1, limit_));
  FV_TRY_ASSIGN(cq_, domain.pd().create_cq(size, &marks_, channel_.get(), vector));
  return {};
}

bool HardwareCq::make_room(size_t entries) noexcept {
  if (entries > capacity() && entries <= limit_) {
    const size_t size = std::min(std::bit_ceil(entries + 1) - 1, limit_);
    const process::RdmaCoreSection section;
    process::note_foreign_mappings();
    // A shortage of memory may pass.
    if (const process::FreshAddresses fresh_addresses;
        const int error = ibv_resize_cq(get(), static_cast<int>(size)))
      limit_ = error == ENOMEM ? limit_ : capacity();
    process::claim_new_mappings(get());
  }
  return entries <= capacity();
}

void HardwareCq::arm() noexcept {
  if (!channel_) return;
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  unsigned events = 0;
  while (ibv_get_cq_event(channel_.get(), &cq, &context) == 0) ++events;
  if (events != 0) ibv_ack_cq_events(get(), events);
  ibv_req_notify_cq(get(), 0);
}

}  // namespace forkverbs::transport
