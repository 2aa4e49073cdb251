// SPDX-License-Identifier: BSD-2-Clause
#include "test/unit/memory_support.hpp"

#include <bit>
#include <fstream>

namespace forkverbs::memory {
namespace {

size_t from_meminfo(const std::string& name) {
  std::ifstream meminfo{"/proc/meminfo"};
  for (std::string line; std::getline(meminfo, line);) {
    if (line.starts_with(name)) return std::stoul(line.substr(name.size()));
  }
  return 0;
}

}  // namespace

std::vector<size_t> available_page_sizes() {
  constexpr size_t pages_needed = 32;
  if (from_meminfo("HugePages_Free:") < pages_needed) return {base_page_size()};
  return {base_page_size(), from_meminfo("Hugepagesize:") * 1024};
}

std::string page_size_name(const testing::TestParamInfo<size_t>& info) {
  return info.param == base_page_size() ? "BasePages" : "HugePages";
}

Pages::Pages(size_t count, size_t page_size, int sharing)
    : count_{count},
      page_size_{page_size},
      sharing_{sharing},
      reservation_{(count + 3) * page_size, MAP_PRIVATE | MAP_NORESERVE},
      start_{(reinterpret_cast<uintptr_t>(reservation_.data()) + 2 * page_size) & -page_size} {
  fabtests::check_errno(mprotect(reservation_.data(), reservation_.size(), PROT_NONE), "mprotect");
  map_again(0, count);
}

void Pages::map_again(size_t first, size_t count) const {
  const Range pages = range(first, count);
  const int flags = sharing_ | MAP_ANONYMOUS | MAP_FIXED | (page_size_ == base_page_size() ? 0 : MAP_HUGETLB);
  fabtests::require(mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED,
                    "mmap");
}

std::string Pages::with_flag(const std::string& flag) const {
  std::string picture(count_, '.');
  std::ifstream smaps{"/proc/self/smaps"};
  Range mapping;
  for (std::string line; std::getline(smaps, line) && mapping.start < range().end;) {
    if (std::isupper(line[0]) == 0) {
      mapping = {std::stoul(line, nullptr, 16), std::stoul(line.substr(line.find('-') + 1), nullptr, 16)};
    } else if (line.starts_with("VmFlags:") && line.find(' ' + flag) != std::string::npos) {
      for (size_t page = 0; page < count_; ++page) {
        if (mapping.overlaps(range(page, 1))) picture[page] = '#';
      }
    }
  }
  return picture;
}

void expect_in_child(const std::function<void()>& body, const fabtests::Child::Fork& fork_call) {
  fabtests::Child child{[&](const fabtests::Channel&) {
                          body();
                          fabtests::require(!testing::Test::HasFailure(), "an expectation failed");
                        },
                        fork_call};
  EXPECT_EQ(child.wait().describe(), "ok");
}

}  // namespace forkverbs::memory
