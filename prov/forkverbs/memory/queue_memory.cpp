// SPDX-License-Identifier: BSD-2-Clause
#include "memory/queue_memory.hpp"

#include <cstring>
#include <memory>

namespace forkverbs::memory {

void* QueueMemory::allocate(size_t size, size_t alignment) noexcept {
  try {
    return size <= record_size && alignment <= record_size ? allocate_record()
                                                           : allocate_queue(size, alignment);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void QueueMemory::release(void* address) noexcept {
  if (address != nullptr && queues_.erase(address) == 0) free_records_.push_back(address);
}

void* QueueMemory::allocate_record() {
  if (free_records_.empty()) {
    const size_t per_page = base_page_size() / record_size;
    auto page = OwnPages::map(base_page_size());
    if (!page) return nullptr;
    free_records_.reserve((record_pages_.size() + 1) * per_page);
    std::byte* records = record_pages_.emplace_back(std::move(*page)).data();
    for (size_t i = per_page; i-- > 0;) free_records_.push_back(records + i * record_size);
  }
  void* record = free_records_.back();
  free_records_.pop_back();
  return std::memset(record, 0, record_size);
}

void* QueueMemory::allocate_queue(size_t size, size_t alignment) {
  size_t room = std::max<size_t>(size, 1) + (alignment > base_page_size() ? alignment : 0);
  auto pages = OwnPages::map(room);
  if (!pages) return nullptr;
  void* start = pages->data();
  std::align(std::max<size_t>(alignment, 1), size, start, room);
  queues_.emplace(start, std::move(*pages));
  return start;
}

}  // namespace forkverbs::memory
