// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/buffer_pools.hpp"

#include <algorithm>

#include "base/clock.hpp"

namespace forkverbs::rdm {
namespace {

template <class Block>
Result<Block*> add_block(core::Domain& domain, std::forward_list<Block>& blocks, size_t frames) noexcept {
  const auto pin = [&] { return memory::PinnedBlock::create(domain.pd(), frames * wire::max_frame); };
  auto memory = memory::Cache::making_room(pin);
  if (!memory) return fail(memory.error());
  return catching([&]() -> Result<Block*> {
    Block& block = blocks.emplace_front();
    block.memory = std::move(*memory);
    return &block;
  });
}

Status explained(Status status, size_t frames) noexcept {
  if (!status) memory::explain_failure(status.error(), frames * wire::max_frame);
  return status;
}

}  // namespace

Status ReceivePool::create() noexcept {
  capacity_ = std::min(max_slots, static_cast<size_t>(domain_.device().limits().max_srq_wr));
  ibv_srq_init_attr attributes{.srq_context = &marks_,
                               .attr = {.max_wr = static_cast<uint32_t>(capacity_), .max_sge = 1}};
  FV_TRY_ASSIGN(srq_, verbs::Srq::make("create a shared receive queue", [&] {
                  return ibv_create_srq(domain_.pd().for_queues(), &attributes);
                }));
  do {
    FV_TRY(explained(grow(), block_slots));
  } while (slot_count_ < first_slots && slot_count_ + block_slots <= capacity_);
  post();
  return unposted_ == nullptr ? Status{} : verbs::report_failure("post the first receives", EIO);
}

Status ReceivePool::grow() noexcept {
  Block* block = nullptr;
  FV_TRY_ASSIGN(block, add_block(domain_, blocks_, block_slots));
  auto address = reinterpret_cast<uintptr_t>(block->memory.data());
  for (Slot& slot : block->slots) {
    slot.buffer = {std::exchange(address, address + wire::max_frame), wire::max_frame, block->memory.lkey()};
    slot.request = {.wr_id = reinterpret_cast<uintptr_t>(&slot), .sg_list = &slot.buffer, .num_sge = 1};
    release(slot);
  }
  slot_count_ += block_slots;
  return {};
}

void ReceivePool::post() noexcept {
  if (unposted_ == nullptr) return;
  ibv_recv_wr* refused = unposted_;
  if (ibv_post_srq_recv(srq(), unposted_, &refused) == 0) [[likely]] {
    posted_since_audit_ += std::exchange(unposted_count_, 0);
    unposted_ = nullptr;
  } else {
    // The next release tries these again.
    unposted_ = refused;
  }
}

void ReceivePool::note_burst(size_t completions, size_t links) noexcept {
  const size_t usable = slot_count_ - lost_slots_;
  if (completions >= usable * 3 / 4 &&
      usable + block_slots <= std::min(capacity_, links * wire::window / 2)) {
    // The senders' retries cover for a failure.
    static_cast<void>(grow());
  }
}

void ReceivePool::replace_lost_slots() noexcept {
  // By then every slot that the device still has would have been used.
  if (posted_since_audit_ < 3 * slot_count_) return;
  posted_since_audit_ = 0;
  lost_slots_ = 0;
  for (Block& block : blocks_) {
    for (Slot& slot : block.slots) lost_slots_ += std::exchange(slot.came_back, false) ? 0 : 1;
  }
  if (slot_count_ - lost_slots_ <= first_slots - block_slots) static_cast<void>(grow());
}

Status BouncePool::create() noexcept {
  return explained(grow(), block_buffers);
}

Status BouncePool::grow() noexcept {
  Block* block = nullptr;
  FV_TRY_ASSIGN(block, add_block(domain_, blocks_, block_buffers));
  std::byte* data = block->memory.data();
  for (Buffer& buffer : block->buffers) {
    buffer = {.data = std::exchange(data, data + wire::max_frame), .key = block->memory.lkey()};
    release(buffer);
  }
  buffer_count_ += block_buffers;
  return {};
}

bool BouncePool::try_to_grow(size_t links, bool past_limit) noexcept {
  constexpr size_t per_link = 16;
  constexpr size_t at_least = 128;
  constexpr size_t at_most = 2048;
  constexpr Milliseconds pause_after_failure = 100;
  const bool is_at_limit = buffer_count_ >= std::clamp(links * per_link, at_least, at_most);
  if ((is_at_limit && !past_limit) || coarse_now() < next_try_) return false;
  if (grow()) return true;
  next_try_ = coarse_now() + pause_after_failure;
  return false;
}

}  // namespace forkverbs::rdm
