// SPDX-License-Identifier: BSD-2-Clause
#include "process/shared_mapping.hpp"

#include <sys/mman.h>

namespace forkverbs::process {

SharedMapping::~SharedMapping() {
  if (data() != nullptr) munmap(data_, size_);
}

Status SharedMapping::map(int fd, size_t size) noexcept {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return fail_errno();
  if (madvise(start, size, MADV_DONTFORK) != 0) {
    const int error = errno;
    munmap(start, size);
    return fail(error);
  }
  data_ = static_cast<std::byte*>(start);
  size_ = size;
  return {};
}

}  // namespace forkverbs::process
