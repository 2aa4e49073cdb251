// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include "base/result.hpp"

namespace forkverbs::memory {

class OwnPages {
 public:
  static Result<OwnPages> map(size_t bytes) noexcept {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return fail_errno();
    madvise(start, bytes, MADV_WIPEONFORK);
    OwnPages pages;
    pages.pages_ = {static_cast<std::byte*>(start), Unmap{bytes}};
    return pages;
  }

  std::byte* data() const noexcept { return pages_.get(); }
  size_t size() const noexcept { return pages_ ? pages_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* start) const noexcept { munmap(start, bytes); }
  };
  std::unique_ptr<std::byte, Unmap> pages_;
};

}  // namespace forkverbs::memory
