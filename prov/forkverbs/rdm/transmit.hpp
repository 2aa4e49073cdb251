// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/mr.hpp"
#include "base/copy_short.hpp"
#include "rdm/frame_writer.hpp"

// Takes the application's sends, RMA and atomics.
namespace forkverbs::rdm {

// `limit` is how many transmits may wait on one peer.
ssize_t send_message(Engine& engine, size_t limit, const core::Message& message) noexcept;
ssize_t queue_rma(Engine& engine, size_t limit, const core::Rma& rma) noexcept;
ssize_t queue_atomic(Engine& engine, size_t limit, const core::Atomic& atomic) noexcept;

int query_atomic(fi_datatype datatype, fi_op op, fi_atomic_attr& attributes, uint64_t flags) noexcept;

inline constexpr uint64_t unsupported_flags = FI_FENCE | FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

// A descriptor is looked at even where the NIC needs none, since its inherited memory may be gone.
inline bool is_usable(void* descriptor) noexcept {
  return descriptor == nullptr || core::Mr::of(descriptor)->make_current();
}

inline bool is_current(void* descriptor) noexcept {
  return descriptor == nullptr || core::Mr::of(descriptor)->is_current();
}

// The link, if a request may go on it now, ahead of nothing.
[[gnu::always_inline]] inline Link* open_link(const Engine& engine, fi_addr_t index) noexcept {
  const Peer* peer = engine.peers.known(index);
  Link* link = peer != nullptr ? peer->link : nullptr;
  if (link == nullptr || link->is_held || !link->credits.can_spend() || !peer->requests.empty()) [[unlikely]]
    return nullptr;
  return link;
}

// A short message, which goes straight from the caller's buffer into a work request, with no operation.
class InlineMessage {
 public:
  static constexpr uint64_t excluded_flags = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE | unsupported_flags;

  static size_t head_length(uint64_t flags) noexcept {
    return sizeof(wire::Header) + wire::message_prefix_length(wire_flags(flags));
  }

  // Spends a credit, so the request must be posted.
  [[gnu::always_inline]] InlineMessage(const Engine& engine, Link& link,
                                       const core::Message& message) noexcept {
    const uint8_t flags = wire_flags(message.flags);
    const iovec& payload = message.iov[0];
    const size_t head = head_length(message.flags);
    const wire::Header header = next_header(engine, link, wire::Type::message, flags);
    std::memcpy(bytes_.data(), &header, sizeof header);
    wire::encode_message_prefix(&bytes_[sizeof header], flags, message.tag, message.data);
    // One part, since bnxt_re garbles an inline send that has more.
    part_ = {reinterpret_cast<uintptr_t>(bytes_.data()), static_cast<uint32_t>(head + payload.iov_len)};
    // The rest of a work request has no meaning for a plain send, and is too long to clear for each one.
    request_.next = nullptr;
    request_.sg_list = &part_;
    request_.num_sge = 1;
    request_.opcode = IBV_WR_SEND;
    request_.send_flags = IBV_SEND_INLINE;
    copy_short(&bytes_[head], payload.iov_base, payload.iov_len);
  }
  InlineMessage(const InlineMessage&) = delete;
  InlineMessage& operator=(const InlineMessage&) = delete;

  ibv_send_wr& request() noexcept { return request_; }

 private:
  std::array<std::byte, sizeof(wire::Header) + wire::max_message_prefix + max_inject> bytes_;
  ibv_sge part_;
  ibv_send_wr request_;
};

// The usual inline message, which needs nothing to grow or revive. False, with nothing changed, for any
// other.
[[gnu::always_inline]] inline bool send_fast(Engine& engine, Reporter& reporter,
                                                const core::Message& message) noexcept {
  const iovec& payload = message.iov[0];
  if ((message.flags & (InlineMessage::excluded_flags | FI_MORE)) != 0 || payload.iov_base == nullptr ||
      !is_current(message.descriptor(0))) [[unlikely]] {
    return false;
  }
  Link* link = open_link(engine, message.peer);
  if (link == nullptr || payload.iov_len >= link->plain_bound || !link->ring.has_room() ||
      !reporter.accept_transmit_fast(message.flags)) [[unlikely]] {
    return false;
  }
  InlineMessage frame{engine, *link, message};
  engine.doorbell.post(*link, frame.request(), {.context = message.context, .flags = message.flags},
                       reporter.is_awaited(message.flags));
  return true;
}

}  // namespace forkverbs::rdm
