// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>

#include "rdm/buffer_pools.hpp"

namespace forkverbs::rdm {

struct Operation;

// What to do when a work request has finished. All zero for one that only serves the protocol.
struct Posted {
  // Of a transmit that is this one request, and has no operation.
  void* context;
  uint64_t flags;
  Operation* operation;
  BouncePool::Buffer* buffer;
};

// A link's work requests, oldest first. They finish in order, so one completion retires all before it.
class SendRing {
 public:
  static constexpr uint32_t depth = 120;
  // What a link may always have posted. It borrows the rest from the room in the hardware CQ, because a
  // failure completes every request, signalled or not.
  static constexpr uint32_t own_share = 24;

  static bool is_send(const ibv_wc& completion) noexcept { return (completion.wr_id & 1U) != 0; }
  static uint32_t slot_of(const ibv_wc& completion) noexcept {
    return static_cast<uint32_t>(completion.wr_id) >> 1U;
  }

  void set_slot(uint32_t slot) noexcept { id_base_ = slot << 1U | 1U; }

  void signal_all() noexcept { signal_interval_ = 1; }

  uint32_t size() const noexcept { return tail_ - head_; }
  bool empty() const noexcept { return head_ == tail_; }
  // Whether a completion will come that empties it.
  bool will_empty() const noexcept { return unsignalled_ == 0; }
  bool has_room() const noexcept { return size() < allowance_; }
  uint32_t allowance() const noexcept { return allowance_; }
  void set_allowance(uint32_t allowance) noexcept { allowance_ = allowance; }

  // Records a request that is about to be posted, and signals it if that is wanted or due.
  void push(ibv_send_wr& request, const Posted& posted, bool signalled) noexcept {
    request.wr_id = uint64_t{tail_} << 32U | id_base_;
    if (signalled || ++unsignalled_ == signal_interval_) {
      request.send_flags |= IBV_SEND_SIGNALED;
      unsignalled_ = 0;
    }
    Posted& entry = entries_[tail_++ % entries_.size()];
    // Field by field, so that the caller's copy need not exist.
    entry.context = posted.context;
    entry.flags = posted.flags;
    entry.operation = posted.operation;
    entry.buffer = posted.buffer;
  }

  // How many requests a completion accounts for, its own included. Zero if they were already given up.
  uint32_t finished_by(const ibv_wc& completion) const noexcept {
    const uint32_t before = static_cast<uint32_t>(completion.wr_id >> 32U) - head_;
    return before < size() ? before + 1 : 0;
  }

  // The oldest request, if the completion is for that one alone.
  const Posted* sole_one_finished_by(const ibv_wc& completion) const noexcept {
    return completion.wr_id >> 32U == head_ && !empty() ? &entries_[head_ % entries_.size()] : nullptr;
  }

  Posted pop() noexcept { return entries_[head_++ % entries_.size()]; }

 private:
  static constexpr uint32_t usual_signal_interval = 16;
  static_assert(usual_signal_interval < own_share);

  uint32_t head_ = 0;
  uint32_t tail_ = 0;
  uint32_t allowance_ = 0;
  uint32_t unsignalled_ = 0;
  uint32_t signal_interval_ = usual_signal_interval;
  uint32_t id_base_ = 0;
  // With room beyond the depth for the marker of a link that closes.
  std::array<Posted, 128> entries_;
};

}  // namespace forkverbs::rdm
