// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "fabtests/common/failure.hpp"
#include "fabtests/common/memory.hpp"
#include "fabtests/common/process.hpp"
#include "memory/range.hpp"

namespace forkverbs::memory {

// The base page size, and the default huge one where the system has such pages to spare.
std::vector<size_t> available_page_sizes();
std::string page_size_name(const testing::TestParamInfo<size_t>& info);

// Private pages of one size, between two runs of unused addresses.
class Pages {
 public:
  explicit Pages(size_t count, size_t page_size = base_page_size(), int sharing = MAP_PRIVATE);

  Range range() const { return range(0, count_); }
  Range range(size_t first, size_t count) const {
    return {start_ + first * page_size_, start_ + (first + count) * page_size_};
  }

  // Puts fresh pages in the place of these.
  void map_again(size_t first, size_t count) const;

  // One character for each page: '#' if /proc/self/smaps gives it this flag, else '.'.
  std::string with_flag(const std::string& flag) const;

 private:
  size_t count_;
  size_t page_size_;
  int sharing_;
  fabtests::Mapping reservation_;
  uintptr_t start_;
};

inline fabtests::Slice slice_of(Range range) {
  return {range.data(), range.size()};
}

// Reports a failed expectation, a crash or a hang in the child as a failure of the test.
void expect_in_child(const std::function<void()>& body, const fabtests::Child::Fork& fork_call = {});

}  // namespace forkverbs::memory
