// SPDX-License-Identifier: BSD-2-Clause
#include "memory/own_pages.hpp"

#include <sys/mman.h>

#include <utility>

namespace forkverbs::memory {

Result<OwnPages> OwnPages::map(size_t bytes) noexcept {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return fail_errno();
  OwnPages pages;
  pages.data_ = static_cast<std::byte*>(start);
  pages.size_ = bytes;
  if (madvise(start, bytes, MADV_WIPEONFORK) == 0) return pages;
  if (errno != EINVAL || madvise(start, bytes, MADV_DONTFORK) != 0) return fail(FI_ENOMEM);
  pages.child_gets_zeroes_ = false;
  return pages;
}

OwnPages& OwnPages::operator=(OwnPages&& other) noexcept {
  unmap();
  data_ = std::exchange(other.data_, nullptr);
  size_ = std::exchange(other.size_, 0);
  child_gets_zeroes_ = other.child_gets_zeroes_;
  origin_ = other.origin_;
  return *this;
}

void OwnPages::undo_foreign_advice() const noexcept {
  if (child_gets_zeroes_) madvise(data_, size_, MADV_DOFORK);
}

void OwnPages::unmap() noexcept {
  if (data_ != nullptr && (child_gets_zeroes_ || !origin_.is_inherited())) munmap(data_, size_);
  data_ = nullptr;
}

}  // namespace forkverbs::memory
