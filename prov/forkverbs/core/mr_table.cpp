// SPDX-License-Identifier: BSD-2-Clause
#include "core/mr_table.hpp"

#include <algorithm>

#include "core/mr.hpp"

namespace forkverbs::core {

Result<uint32_t> MrTable::insert(Mr& region) {
  if (first_free_ == none) {
    if (slots_.size() == LastingKey::slot_count) {
      FV_WARN(FI_LOG_MR, "a domain holds at most %u memory regions: close some", LastingKey::slot_count);
      return fail(FI_ENOSPC);
    }
    slots_.push_back({nullptr, none});
    first_free_ = static_cast<uint32_t>(slots_.size() - 1);
  }
  const uint32_t slot = std::exchange(first_free_, slots_[first_free_].next_free);
  slots_[slot].region = &region;
  ++count_;
  return slot;
}

void MrTable::erase(uint32_t slot) noexcept {
  slots_[slot] = {nullptr, std::exchange(first_free_, slot)};
  --count_;
}

Mr* MrTable::find(uint64_t lasting_key) const noexcept {
  const uint32_t slot = LastingKey::slot(lasting_key);
  Mr* region = slot < slots_.size() ? slots_[slot].region : nullptr;
  return region != nullptr && region->key == lasting_key ? region : nullptr;
}

bool MrTable::contains(const Mr* region) noexcept {
  const std::lock_guard guard{lock_};
  return std::ranges::find(slots_, region, &Slot::region) != slots_.end();
}

bool MrTable::empty() noexcept {
  const std::lock_guard guard{lock_};
  return count_ == 0;
}

void MrTable::abandon() noexcept {
  const std::lock_guard guard{lock_};
  if (generation_ < LastingKey::last_generation) ++generation_;
  for (const Slot& slot : slots_) {
    if (slot.region != nullptr) slot.region->abandon();
  }
}

Status MrTable::revive_hardware_keys() noexcept {
  if (key_kind_ != KeyKind::hardware) return {};
  const std::lock_guard guard{lock_};
  for (const Slot& slot : slots_) {
    if (slot.region == nullptr || !slot.region->is_remote()) continue;
    // One whose memory is gone fails only the operations that name it.
    if (const Status status = slot.region->make_current(); !status && status.error() != -FI_EFAULT)
      return status;
  }
  return {};
}

}  // namespace forkverbs::core
