// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/mr.hpp"
#include "rdm/frame_writer.hpp"

// Takes the application's sends, RMA and atomics.
namespace forkverbs::rdm {

// `limit` is how many transmits may wait on one peer.
ssize_t queue_message(Engine& engine, size_t limit, const core::Message& message) noexcept;
ssize_t queue_rma(Engine& engine, size_t limit, const core::Rma& rma) noexcept;
ssize_t queue_atomic(Engine& engine, size_t limit, const core::Atomic& atomic) noexcept;

int query_atomic(fi_datatype datatype, fi_op op, fi_atomic_attr& attributes, uint64_t flags) noexcept;

inline constexpr uint64_t unsupported_flags = FI_FENCE | FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

// A descriptor is looked at even where the NIC needs none, since its inherited memory may be gone.
inline bool is_usable(void* descriptor) noexcept {
  return descriptor == nullptr || core::Mr::of(descriptor)->make_current();
}

// The short way for a short message: straight from the caller's buffer into a work request, with no
// operation. False if it has to be queued instead.
[[gnu::always_inline]] inline bool send_inline(Engine& engine, const core::Message& message) noexcept {
  const Peer* peer = engine.peers.known(message.peer);
  if (peer == nullptr || peer->link == nullptr || message.iov.size() != 1 ||
      (message.flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE | unsupported_flags)) != 0) [[unlikely]] {
    return false;
  }
  Link& link = *peer->link;
  const iovec& payload = message.iov[0];
  const uint8_t flags = wire_flags(message.flags);
  std::array<std::byte, sizeof(wire::Header) + wire::max_message_prefix> head;
  const size_t head_length =
      sizeof(wire::Header) +
      wire::encode_message_prefix(&head[sizeof(wire::Header)], flags, message.tag, message.data);
  if (payload.iov_len > max_inject || head_length + payload.iov_len > link.inline_limit || link.is_held ||
      !link.credits.can_spend() || !peer->requests.empty() || !engine.links.make_room(link) ||
      (payload.iov_base == nullptr && payload.iov_len != 0) || !is_usable(message.descriptor(0)) ||
      !engine.reporter.accept_transmit(message.flags)) [[unlikely]] {
    return false;
  }

  const wire::Header header = next_header(engine, link, wire::Type::message, flags);
  std::memcpy(head.data(), &header, sizeof header);
  std::array<ibv_sge, 2> parts{
      {{reinterpret_cast<uintptr_t>(head.data()), static_cast<uint32_t>(head_length)},
       {reinterpret_cast<uintptr_t>(payload.iov_base), static_cast<uint32_t>(payload.iov_len)}}};
  // The rest of a work request has no meaning for a plain send, and is too long to clear for each one.
  ibv_send_wr request;
  request.next = nullptr;
  request.sg_list = parts.data();
  request.num_sge = payload.iov_len != 0 ? 2 : 1;
  request.opcode = IBV_WR_SEND;
  request.send_flags = IBV_SEND_INLINE;
  const Posted posted{.context = message.context, .flags = message.flags};
  const bool signalled = engine.reporter.is_awaited(message.flags);
  if ((message.flags & FI_MORE) != 0) {
    engine.doorbell.hold(link, request, posted, signalled);
  } else {
    engine.doorbell.post(link, request, posted, signalled);
  }
  return true;
}

}  // namespace forkverbs::rdm
