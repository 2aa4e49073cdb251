// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/rc_pools.hpp"

#include <algorithm>

namespace forkverbs::transport {
namespace {

constexpr Milliseconds pause_after_failure = 100;

template <class Block>
Result<Block*> add_block(core::Domain& domain, std::forward_list<Block>& blocks, size_t frames) noexcept {
  const auto pin = [&] { return memory::PinnedBlock::create(domain.pd(), frames * rc_frame_size); };
  auto memory = memory::Cache::making_room(pin);
  if (!memory) return fail(memory.error());
  return catching([&]() -> Result<Block*> {
    Block& block = blocks.emplace_front();
    block.memory = std::move(*memory);
    return &block;
  });
}

Status explained(Status status, size_t frames) noexcept {
  if (!status) memory::explain_failure(status.error(), frames * rc_frame_size);
  return status;
}

}  // namespace

Status ReceivePool::create() noexcept {
  const auto device_limit = static_cast<size_t>(domain_.device().limits().max_srq_wr);
  capacity_ = std::clamp(device_limit / block_slots * block_slots, block_slots, max_slots);
  ibv_srq_init_attr attributes{.srq_context = &marks_,
                               .attr = {.max_wr = static_cast<uint32_t>(capacity_), .max_sge = 1}};
  FV_TRY_ASSIGN(srq_, verbs::Srq::make("create a shared receive queue", [&] {
                  return ibv_create_srq(domain_.pd().for_queues(), &attributes);
                }));
  return explained(provide(std::min(capacity_, 2 * block_slots)), block_slots);
}

Status ReceivePool::provide(size_t slots) noexcept {
  while (slot_count_ - lost_slots_ < slots) {
    Block* block = nullptr;
    FV_TRY_ASSIGN(block, add_block(domain_, blocks_, block_slots));
    auto address = reinterpret_cast<uintptr_t>(block->memory.data());
    for (Slot& slot : block->slots) {
      slot.buffer = {std::exchange(address, address + rc_frame_size), rc_frame_size, block->memory.lkey()};
      slot.request = {.wr_id = reinterpret_cast<uintptr_t>(&slot), .sg_list = &slot.buffer, .num_sge = 1};
      slot.pool = this;
      slot.release();
    }
    slot_count_ += block_slots;
  }
  return unposted_count_ < chain_length ? Status{} : verbs::report_failure("post receives", EIO);
}

bool ReceivePool::reserve(size_t count, size_t left_over) noexcept {
  const size_t wanted = reserved_ + count + left_over;
  if (wanted > slot_count_ - lost_slots_) {
    // Whoever asks for slots to be left over can do without, so a failure is worth neither a warning nor
    // another try soon.
    const bool is_needed = left_over == 0;
    if (wanted > capacity_ || (!is_needed && coarse_now() < next_try_)) return false;
    if (const Status status = provide(wanted); !(is_needed ? explained(status, block_slots) : status)) {
      next_try_ = coarse_now() + pause_after_failure;
      return false;
    }
  }
  reserved_ += count;
  return true;
}

void ReceivePool::post() noexcept {
  ibv_recv_wr* refused = unposted_;
  if (ibv_post_srq_recv(srq(), unposted_, &refused) == 0) [[likely]] {
    posted_since_audit_ += std::exchange(unposted_count_, 0);
    unposted_ = nullptr;
  } else {
    // The next release tries these again.
    unposted_ = refused;
  }
}

void ReceivePool::remove_channel(size_t reserved) noexcept {
  --channels_;
  reserved_ -= reserved;
  // By then every slot that the device still has would have been used.
  if (posted_since_audit_ < 3 * slot_count_) return;
  posted_since_audit_ = 0;
  lost_slots_ = 0;
  for (Block& block : blocks_) {
    for (Slot& slot : block.slots) lost_slots_ += std::exchange(slot.came_back, false) ? 0 : 1;
  }
  // The senders' retries cover for a failure.
  static_cast<void>(provide(reserved_));
}

Status BouncePool::create() noexcept {
  return explained(grow(), block_buffers);
}

Status BouncePool::grow() noexcept {
  Block* block = nullptr;
  FV_TRY_ASSIGN(block, add_block(domain_, blocks_, block_buffers));
  std::byte* data = block->memory.data();
  for (Buffer& buffer : block->buffers) {
    buffer = {.data = std::exchange(data, data + rc_frame_size), .key = block->memory.lkey()};
    release(buffer);
  }
  buffer_count_ += block_buffers;
  return {};
}

bool BouncePool::try_to_grow(size_t channels, bool is_first) noexcept {
  constexpr size_t per_channel = 16;
  constexpr size_t at_least = 128;
  constexpr size_t at_most = 2048;
  const bool is_at_limit = buffer_count_ >= std::clamp(channels * per_channel, at_least, at_most);
  if ((is_at_limit && !is_first) || coarse_now() < next_try_) return false;
  if (grow()) return true;
  next_try_ = coarse_now() + pause_after_failure;
  return false;
}

}  // namespace forkverbs::transport
