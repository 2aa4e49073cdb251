// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdint>

#include <unordered_set>

#include "base/id_table.hpp"
#include "base/result.hpp"
#include "process/locks.hpp"

namespace forkverbs::core {

class Mr;

enum class KeyKind {
  hardware,  // the NIC's own key, which changes in a child
  lasting,   // a LastingKey
};

// A remote key that stays valid in a child. A peer uses the NIC's key inside it if the region was
// registered by the very process that it talks to, which the generation tells. Otherwise it asks.
struct LastingKey {
  static constexpr unsigned slot_bits = 22;
  static constexpr uint32_t slot_count = 1U << slot_bits;
  // Generations stop here, and keys of this one are always asked for.
  static constexpr uint16_t last_generation = (1U << (32 - slot_bits)) - 1;

  static constexpr uint64_t make(uint16_t generation, uint32_t slot, uint32_t hardware_key) noexcept {
    return (uint64_t{generation} << slot_bits | slot) << 32 | hardware_key;
  }
  static constexpr uint16_t generation(uint64_t key) noexcept { return key >> (32 + slot_bits); }
  static constexpr uint32_t slot(uint64_t key) noexcept { return (key >> 32) % slot_count; }
  static constexpr uint32_t hardware_key(uint64_t key) noexcept { return static_cast<uint32_t>(key); }
};

// What stands for the NIC's key where there is no NIC: the region's slot, and a count of the regions that
// the domain has opened, so that the key of a closed region does not fit the next one in its slot.
struct SoftwareKey {
  static constexpr unsigned count_bits = 32 - LastingKey::slot_bits;

  static constexpr uint32_t make(uint32_t slot, uint32_t count) noexcept {
    return slot << count_bits | count % (1U << count_bits);
  }
  static constexpr uint32_t slot(uint32_t key) noexcept { return key >> count_bits; }
};

// A domain's memory regions. It has its own lock, so that threads register without stopping the data path.
class MrTable {
 public:
  explicit MrTable(KeyKind key_kind) noexcept : key_kind_{key_kind} {}

  KeyKind key_kind() const noexcept { return key_kind_; }

  // How many times the domain has been inherited.
  uint16_t generation() const noexcept { return generation_; }

  // Hold it to call any of the next six, and for as long as the region found is in use.
  process::Mutex& lock() noexcept { return lock_; }

  // Returns the region's slot.
  Result<uint32_t> insert(Mr& region) noexcept;
  void erase(uint32_t slot) noexcept { regions_.erase(slot); }
  Mr* find(uint64_t lasting_key) const noexcept;
  uint32_t next_software_key(uint32_t slot) noexcept { return SoftwareKey::make(slot, ++software_keys_); }
  Mr* find_by_software_key(uint32_t key) const noexcept;
  // Among the regions that peers may access. It may look at all of them.
  Mr* find_by_hardware_key(uint32_t key) noexcept;

  // Those of the regions that are open. May throw std::bad_alloc.
  std::unordered_set<const void*> descriptors();
  bool empty() noexcept;
  void abandon() noexcept;

  // Reading a key makes no call, so a hardware key cannot wait for its region's first use.
  Status revive_hardware_keys() noexcept;

 private:
  KeyKind key_kind_;
  uint16_t generation_ = 0;
  uint32_t software_keys_ = 0;
  // Where find_by_hardware_key() looks first.
  uint32_t last_found_slot_ = 0;
  process::ObjectLock lock_{process::Rank::table};
  IdTable<Mr> regions_;
};

}  // namespace forkverbs::core
