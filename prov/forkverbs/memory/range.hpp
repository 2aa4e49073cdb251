// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/result.hpp"

namespace forkverbs::memory {

inline size_t base_page_size() noexcept {
  return static_cast<size_t>(getpagesize());
}

// The addresses from `start` up to, but not including, `end`.
struct Range {
  uintptr_t start = 0;
  uintptr_t end = 0;

  // Refuses a range that would wrap around, either now or when it is rounded to pages.
  static Result<Range> of(const void* first, size_t length) noexcept {
    constexpr uintptr_t highest = UINTPTR_MAX - (UINTPTR_MAX >> 8);
    const auto address = reinterpret_cast<uintptr_t>(first);
    if (address > highest || length > highest - address) [[unlikely]]
      return fail(FI_EINVAL);
    return Range{address, address + length};
  }

  void* data() const noexcept { return reinterpret_cast<void*>(start); }
  size_t size() const noexcept { return end - start; }
  bool empty() const noexcept { return end <= start; }
  bool contains(uintptr_t address) const noexcept { return start <= address && address < end; }
  bool contains(Range other) const noexcept { return start <= other.start && other.end <= end; }
  bool overlaps(Range other) const noexcept { return !clipped_to(other).empty(); }

  Range clipped_to(Range other) const noexcept {
    return {std::max(start, other.start), std::min(end, other.end)};
  }

  // `page_size` is a power of two.
  Range rounded_out(size_t page_size) const noexcept {
    return {start & -page_size, (end + page_size - 1) & -page_size};
  }

  bool operator==(const Range&) const = default;
};

inline constexpr Range all_addresses{0, UINTPTR_MAX};

}  // namespace forkverbs::memory
