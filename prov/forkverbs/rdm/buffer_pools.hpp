// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <forward_list>

#include "core/domain.hpp"
#include "memory/pinned_block.hpp"
#include "rdm/wire.hpp"

// The pinned buffers that all of an endpoint's peers share. Their bookkeeping is outside them, since a child
// reads the buffers themselves as zeros.
namespace forkverbs::rdm {

// The shared receive queue. It starts small, and grows only when bursts nearly empty it.
class ReceivePool {
 public:
  static constexpr size_t max_slots = 2048;

  struct Slot {
    ibv_recv_wr request;
    ibv_sge buffer;
    bool came_back;

    const std::byte* data() const noexcept { return reinterpret_cast<const std::byte*>(buffer.addr); }
  };

  explicit ReceivePool(core::Domain& domain) noexcept : domain_{domain} {}

  Status create() noexcept;
  ibv_srq* srq() const noexcept { return srq_.get(); }
  const verbs::AsyncMarks& marks() const noexcept { return marks_; }

  // A slot's address is its work request's id, which is therefore even.
  static Slot& slot_of(const ibv_wc& completion) noexcept {
    return *reinterpret_cast<Slot*>(completion.wr_id);
  }

  // Slots go back to the device in chains, for one doorbell.
  void release(Slot& slot) noexcept {
    slot.came_back = true;
    slot.request.next = std::exchange(unposted_, &slot.request);
    if (++unposted_count_ >= chain_length) post();
  }

  // So many completions came without a pause. Grows if that is most of the queue, and `links` could use more.
  void note_burst(size_t completions, size_t links) noexcept;

  // A queue pair that ends in mid-message may never give its slot back. Makes up for those.
  void replace_lost_slots() noexcept;

 private:
  static constexpr size_t chain_length = 16;
  static constexpr size_t block_slots = 64;
  static constexpr size_t first_slots = 2 * block_slots;

  struct Block {
    memory::PinnedBlock memory;
    std::array<Slot, block_slots> slots;
  };

  void post() noexcept;
  Status grow() noexcept;

  ibv_recv_wr* unposted_ = nullptr;
  size_t unposted_count_ = 0;
  size_t posted_since_audit_ = 0;
  size_t slot_count_ = 0;
  size_t lost_slots_ = 0;
  size_t capacity_ = 0;
  core::Domain& domain_;
  std::forward_list<Block> blocks_;
  verbs::AsyncMarks marks_;
  verbs::Srq srq_;
};

// Buffers for what is too long to go inline, and is not registered.
class BouncePool {
 public:
  struct Buffer {
    std::byte* data;
    uint32_t key;
    // For a read: how many bytes arrive here, and where in the operation they belong.
    uint32_t length;
    size_t offset;
    Buffer* next;
  };

  explicit BouncePool(core::Domain& domain) noexcept : domain_{domain} {}

  // The first block is pinned at once, so that copying works when nothing more can be.
  Status create() noexcept;

  // Null if all are in use. `links` sets how far the pool may grow, except for a link's first buffer:
  // peers that take nothing for a while must not stop the sends to others.
  Buffer* take(size_t links, bool is_first) noexcept {
    if (free_ == nullptr && !try_to_grow(links, is_first)) [[unlikely]]
      return nullptr;
    return std::exchange(free_, free_->next);
  }
  void release(Buffer& buffer) noexcept { buffer.next = std::exchange(free_, &buffer); }
  bool has_free() const noexcept { return free_ != nullptr; }

 private:
  static constexpr size_t block_buffers = 32;

  struct Block {
    memory::PinnedBlock memory;
    std::array<Buffer, block_buffers> buffers;
  };

  Status grow() noexcept;
  [[gnu::cold]] bool try_to_grow(size_t links, bool past_limit) noexcept;

  Buffer* free_ = nullptr;
  size_t buffer_count_ = 0;
  int64_t next_try_ = 0;
  core::Domain& domain_;
  std::forward_list<Block> blocks_;
};

}  // namespace forkverbs::rdm
