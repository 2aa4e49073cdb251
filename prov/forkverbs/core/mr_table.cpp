// SPDX-License-Identifier: BSD-2-Clause
#include "core/mr_table.hpp"

#include "core/mr.hpp"

namespace forkverbs::core {

Result<uint32_t> MrTable::insert(Mr& region) noexcept {
  if (regions_.size() == LastingKey::slot_count) {
    FV_WARN(FI_LOG_MR, "a domain holds at most %u memory regions: close some", LastingKey::slot_count);
    return fail(FI_ENOSPC);
  }
  const auto slot = regions_.insert(region);
  if (!slot) return fail(FI_ENOMEM);
  return *slot;
}

Mr* MrTable::find(uint64_t lasting_key) const noexcept {
  Mr* region = regions_.find(LastingKey::slot(lasting_key));
  return region != nullptr && region->key == lasting_key ? region : nullptr;
}

Mr* MrTable::find_by_software_key(uint32_t key) const noexcept {
  Mr* region = regions_.find(SoftwareKey::slot(key));
  return region != nullptr && region->rkey() == key ? region : nullptr;
}

Mr* MrTable::find_by_hardware_key(uint32_t key) noexcept {
  const auto has_key = [key](const Mr& region) {
    return region.is_remote() && region.is_current() && region.rkey() == key;
  };
  Mr* found = regions_.find(last_found_slot_);
  if (found != nullptr && has_key(*found)) return found;
  found = nullptr;
  regions_.for_each([&](Mr& region) {
    if (has_key(region)) found = &region;
  });
  if (found != nullptr) last_found_slot_ = LastingKey::slot(found->key);
  return found;
}

std::unordered_set<const void*> MrTable::descriptors() {
  const std::lock_guard guard{lock_};
  std::unordered_set<const void*> all{regions_.size()};
  regions_.for_each([&](const Mr& region) { all.insert(region.mem_desc); });
  return all;
}

bool MrTable::empty() noexcept {
  const std::lock_guard guard{lock_};
  return regions_.size() == 0;
}

void MrTable::abandon() noexcept {
  const std::lock_guard guard{lock_};
  if (generation_ < LastingKey::last_generation) ++generation_;
  regions_.for_each([](Mr& region) { region.abandon(); });
}

Status MrTable::revive_hardware_keys() noexcept {
  if (key_kind_ != KeyKind::hardware) return {};
  const std::lock_guard guard{lock_};
  Status outcome;
  regions_.for_each([&](Mr& region) {
    if (!outcome || !region.is_remote()) return;
    // One whose memory is gone fails only the operations that name it.
    if (const Status status = region.make_current(); to_code(status) != -FI_EFAULT) outcome = status;
  });
  return outcome;
}

}  // namespace forkverbs::core
