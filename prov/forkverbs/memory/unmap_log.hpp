// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sched.h>

#include <array>
#include <atomic>

#include "memory/range.hpp"

namespace forkverbs::memory {

// The latest ranges whose pages were taken away. One thread writes without ever waiting, and each reader
// keeps its own place.
class UnmapLog {
 public:
  static constexpr size_t capacity = 256;

  struct Cursor {
    uint64_t version = 0;
    uint64_t position = 0;
  };

  // The kernel lets munmap return as soon as its event is read. So readers must be held up from before
  // that read until the range is in the log.
  void begin_writing() noexcept { version_.fetch_add(1); }
  void end_writing() noexcept { version_.fetch_add(1); }

  void write(Range range) noexcept {
    const uint64_t position = written_.fetch_add(1);
    slots_[position % capacity].start = range.start;
    slots_[position % capacity].end = range.end;
  }

  bool has_news(uint64_t seen_version) const noexcept { return version_.load() != seen_version; }

  // Visits what is new. A reader that has fallen too far behind is told that everything went.
  template <class Visit>
  void read(Cursor& cursor, Visit visit) const noexcept {
    const Cursor now = settled();
    const auto overtaken = [&] { return written_.load() - cursor.position > capacity; };
    for (uint64_t position = cursor.position; position != now.position; ++position) {
      const Range range{slots_[position % capacity].start, slots_[position % capacity].end};
      if (overtaken()) {
        visit(all_addresses);
        break;
      }
      visit(range);
    }
    cursor = now;
  }

  // The end of the log, once any write that has begun is in it.
  Cursor settled() const noexcept {
    for (;;) {
      const Cursor now{version_.load(), written_.load()};
      if (now.version % 2 == 0 && now.version == version_.load()) return now;
      sched_yield();
    }
  }

 private:
  struct Slot {
    std::atomic<uintptr_t> start{0};
    std::atomic<uintptr_t> end{0};
  };

  // Odd while the writer is at work.
  std::atomic<uint64_t> version_{0};
  std::atomic<uint64_t> written_{0};
  std::array<Slot, capacity> slots_;
};

}  // namespace forkverbs::memory
