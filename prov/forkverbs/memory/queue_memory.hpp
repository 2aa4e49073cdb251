// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <map>
#include <vector>

#include "memory/own_pages.hpp"

namespace forkverbs::memory {

// Memory for a driver's queues and doorbell records, away from the heap and out of a fork's reach.
// The caller serialises access.
class QueueMemory {
 public:
  // Zeroed. Null when memory has run out.
  void* allocate(size_t size, size_t alignment) noexcept;
  void release(void* address) noexcept;

 private:
  // Doorbell records share pages, but not cache lines.
  static constexpr size_t record_size = 128;

  void* allocate_record();
  void* allocate_queue(size_t size, size_t alignment);

  std::map<void*, OwnPages> queues_;
  std::vector<OwnPages> record_pages_;
  // Always has the capacity for every record.
  std::vector<void*> free_records_;
};

}  // namespace forkverbs::memory
