// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/engine.hpp"

namespace forkverbs::rdm {

inline uint8_t wire_flags(uint64_t flags) noexcept {
  return ((flags & FI_TAGGED) != 0 ? wire::tagged_flag : 0) |
         ((flags & FI_REMOTE_CQ_DATA) != 0 ? wire::data_flag : 0);
}

// Settles a frame's credits. Call it only for a frame that will be posted.
inline wire::Header next_header(const Engine& engine, Link& link, wire::Type type, uint8_t flags) noexcept {
  if (wire::is_request(type)) link.credits.spend();
  // A peer that is slow to take our replies gets no credit to ask for more.
  const uint16_t returned = link.unsent_replies < wire::window ? link.credits.take_owed() : 0;
  return wire::make_header(type, flags | engine.receiver.hold_flag(), returned, link.peer_hello.slot);
}

template <class T>
wire::Bytes bytes_of(const T& value) noexcept {
  return std::as_bytes(std::span{&value, 1});
}

// Builds one frame, inline if it is short and in a bounce buffer if not. If it is true, fill it and send it.
class FrameWriter {
 public:
  // `length` is what follows the header. `must_be_registered` is for a frame that will have a tail.
  FrameWriter(Engine& engine, Link& link, wire::Type type, size_t length,
              bool must_be_registered = false) noexcept
      : engine_{engine}, link_{link}, type_{type} {
    if ((wire::is_request(type) && !link.credits.can_spend()) || !engine.links.make_room(link)) return;
    if (!must_be_registered && sizeof(wire::Header) + length <= link.inline_limit) {
      start_ = local_.data();
    } else if (buffer_ = engine.sender.take_buffer(link); buffer_ != nullptr) {
      start_ = buffer_->data;
    }
  }

  explicit operator bool() const noexcept { return start_ != nullptr; }

  std::byte* extend(size_t length) noexcept { return start_ + std::exchange(length_, length_ + length); }

  void put(wire::Bytes bytes) noexcept {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
  }

  void put(const Payload& payload) noexcept {
    const iovec to{extend(payload.size()), payload.size()};
    payload.copy_to({&to, 1}, payload.size());
  }

  // Has the frame's arrival end one of the peer's memory windows.
  void invalidate(uint32_t key) noexcept {
    opcode_ = IBV_WR_SEND_WITH_INV;
    invalidated_key_ = key;
  }

  // `waiting` does not end before the frame has been acknowledged. `tail` is sent from where it lies.
  void send(uint8_t flags = 0, Operation* waiting = nullptr, const ibv_sge* tail = nullptr) noexcept {
    const wire::Header header = next_header(engine_, link_, type_, flags);
    std::memcpy(start_, &header, sizeof header);
    std::array<ibv_sge, 2> parts{{{reinterpret_cast<uintptr_t>(start_), static_cast<uint32_t>(length_),
                                   buffer_ != nullptr ? buffer_->key : 0}}};
    if (tail != nullptr) parts[1] = *tail;
    ibv_send_wr request{.sg_list = parts.data(),
                        .num_sge = tail != nullptr ? 2 : 1,
                        .opcode = opcode_,
                        .send_flags = buffer_ != nullptr ? 0U : unsigned{IBV_SEND_INLINE},
                        .invalidate_rkey = invalidated_key_};
    if (waiting != nullptr) ++waiting->posted;
    engine_.doorbell.post(link_, request, {.operation = waiting, .buffer = buffer_},
                          waiting != nullptr || buffer_ != nullptr);
  }

 private:
  Engine& engine_;
  Link& link_;
  wire::Type type_;
  ibv_wr_opcode opcode_ = IBV_WR_SEND;
  uint32_t invalidated_key_ = 0;
  BouncePool::Buffer* buffer_ = nullptr;
  std::byte* start_ = nullptr;
  size_t length_ = sizeof(wire::Header);
  std::array<std::byte, Doorbell::max_inline> local_;
};

}  // namespace forkverbs::rdm
