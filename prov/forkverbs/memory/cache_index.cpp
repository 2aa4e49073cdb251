// SPDX-License-Identifier: BSD-2-Clause
#include "memory/cache_index.hpp"

namespace forkverbs::memory {

CacheEntry* CacheIndex::create(Range bytes, int access) noexcept {
  CacheEntry* entry = storage_.create();
  if (entry == nullptr) return nullptr;
  entry->bytes = bytes;
  entry->access = access;
  return entry;
}

bool CacheIndex::make_room(size_t bytes) noexcept {
  if (bytes > max_bytes_) return false;
  while (count() >= max_count_ || bytes_ > max_bytes_ - bytes) {
    if (!evict_oldest()) return false;
  }
  return true;
}

void CacheIndex::insert(CacheEntry& entry) noexcept {
  if (!is_remote(entry.access)) {
    auto other = entries_.lower_bound(Key{entry.access, entry.bytes.start, 0});
    while (other != entries_.end() && other->access == entry.access && entry.bytes.contains(other->bytes)) {
      retire(*other++);
    }
  }
  entry.indexed = entries_.insert(entry).second;
  if (entry.indexed) bytes_ += entry.bytes.size();
}

void CacheIndex::retire(CacheEntry& entry) noexcept {
  entries_.erase(entries_.iterator_to(entry));
  bytes_ -= entry.bytes.size();
  entry.indexed = false;
  if (entry.users != 0) return;
  idle_.erase(idle_.iterator_to(entry));
  destroy(entry);
}

void CacheIndex::retire_overlapping(Range range) noexcept {
  for (auto next = entries_.begin(); next != entries_.end();) {
    CacheEntry& entry = *next++;
    if (entry.bytes.overlaps(range)) retire(entry);
  }
}

bool CacheIndex::evict_oldest() noexcept {
  if (idle_.empty()) return false;
  retire(idle_.front());
  return true;
}

void CacheIndex::destroy(CacheEntry& entry) noexcept {
  storage_.destroy(&entry);
}

}  // namespace forkverbs::memory
