// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/doorbell.hpp"

namespace forkverbs::rdm {

void Doorbell::hold(Link& link, ibv_send_wr& request, const Posted& posted, bool signalled) noexcept {
  if (held_count_ == held_.size()) return post(link, request, posted, signalled);
  if (held_link_ != &link) ring_if_pending();
  link.ring.push(request, posted, signalled);

  Held& held = held_[held_count_];
  held.gather = {.addr = reinterpret_cast<uintptr_t>(held.bytes.data())};
  for (const ibv_sge& part : std::span{request.sg_list, static_cast<size_t>(request.num_sge)}) {
    std::memcpy(&held.bytes[held.gather.length], reinterpret_cast<const void*>(part.addr), part.length);
    held.gather.length += part.length;
  }
  held.request = request;
  held.request.sg_list = &held.gather;
  held.request.num_sge = 1;
  if (held_count_ != 0) held_[held_count_ - 1].request.next = &held.request;
  ++held_count_;
  held_link_ = &link;
}

void Doorbell::post_after_held(Link& link, ibv_send_wr& request) noexcept {
  const bool chains = held_link_ == &link;
  if (chains) held_[held_count_ - 1].request.next = &request;
  ring_held();
  if (!chains) ring(link, request);
}

void Doorbell::ring_held() noexcept {
  held_count_ = 0;
  ring(*held_link_, held_[0].request);
}

void Doorbell::post_marker(Link& link) noexcept {
  ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE};
  post(link, request, {}, true);
}

void Doorbell::mark_broken(Link& link, int result) noexcept {
  FV_WARN(FI_LOG_EP_DATA, "the device refused a send to %s (%s): the link closes; see dmesg for the cause",
          link.peer->address.text().data(), error_text(transport::post_error(result)));
  // Nothing more may go, or the peer would see a gap, and a later completion would vouch for this request.
  link.is_broken = true;
  link.qp.flush();
  links_.watch(link);
}

}  // namespace forkverbs::rdm
