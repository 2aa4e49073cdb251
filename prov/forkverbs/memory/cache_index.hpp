// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <tuple>

#include "memory/registration.hpp"

namespace forkverbs::memory {

using NormalLink = boost::intrusive::link_mode<boost::intrusive::normal_link>;

struct CacheEntry : boost::intrusive::set_base_hook<NormalLink>,
                    boost::intrusive::list_base_hook<NormalLink> {
  Range bytes;
  int access = 0;
  uint32_t users = 1;
  // An entry that is not in the index goes with its last user.
  bool indexed = false;
  process::ThreadId owner = 0;
  IntervalTracker::Hold watch;
  Registration registration;
};

// Which registrations a cache has, and which of them to drop first. It registers nothing itself.
// Its destructor frees the entries without releasing them, which is what a child needs.
class CacheIndex {
 public:
  CacheIndex(size_t max_count, size_t max_bytes) noexcept : max_count_{max_count}, max_bytes_{max_bytes} {}

  // An entry with the same rights that covers the bytes. With remote rights it covers no others, since
  // its key goes to a peer.
  CacheEntry* find(Range bytes, int access) noexcept {
    const bool exact = is_remote(access);
    auto entry = entries_.upper_bound(Key{access, bytes.start, exact ? bytes.end : UINTPTR_MAX});
    if (entry == entries_.begin()) return nullptr;
    --entry;
    const bool fits = exact ? entry->bytes == bytes : entry->bytes.contains(bytes);
    return fits && entry->access == access ? &*entry : nullptr;
  }

  void hold(CacheEntry& entry) noexcept {
    if (entry.users++ == 0) idle_.erase(idle_.iterator_to(entry));
  }

  void release(CacheEntry& entry) noexcept {
    if (--entry.users != 0) return;
    if (entry.indexed) [[likely]] {
      idle_.push_back(entry);
    } else {
      destroy(entry);
    }
  }

  // Held once, and not in the index. Null when memory has run out.
  CacheEntry* create(Range bytes, int access) noexcept;

  // Drops idle entries until one more of this size fits the bounds. False if it cannot.
  bool make_room(size_t bytes) noexcept;

  // For an entry that find would not have matched.
  void insert(CacheEntry& entry) noexcept;

  // Takes entries out of the index. Those in use last until they are released.
  void retire(CacheEntry& entry) noexcept;
  void retire_overlapping(Range range) noexcept;

  // False if there was no idle entry.
  bool evict_oldest() noexcept;

  size_t count() const noexcept { return entries_.size(); }
  size_t bytes() const noexcept { return bytes_; }

 private:
  using Key = std::tuple<int, uintptr_t, uintptr_t>;
  struct KeyOf {
    using type = Key;
    Key operator()(const CacheEntry& entry) const noexcept {
      return {entry.access, entry.bytes.start, entry.bytes.end};
    }
  };

  static bool is_remote(int access) noexcept {
    return (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  }

  void destroy(CacheEntry& entry) noexcept;

  size_t max_count_;
  size_t max_bytes_;
  size_t bytes_ = 0;
  Slab<CacheEntry> storage_;
  // No local entry contains another with the same rights, so the last one to start at or before an
  // address also reaches furthest past it.
  boost::intrusive::set<CacheEntry, boost::intrusive::key_of_value<KeyOf>> entries_;
  // Least recently used first.
  boost::intrusive::list<CacheEntry, boost::intrusive::constant_time_size<false>> idle_;
};

}  // namespace forkverbs::memory
