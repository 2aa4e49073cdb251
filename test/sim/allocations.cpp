// SPDX-License-Identifier: BSD-2-Clause
#include "test/sim/allocations.hpp"

#include <malloc.h>
#include <cstdlib>
#include <cstring>
#include <new>

namespace allocations = sim::allocations;

// The standard library's other forms call these.
void* operator new(size_t size) {
  if (allocations::are_the_providers && allocations::failures_left != 0) {
    if (allocations::successes_left == 0) {
      --allocations::failures_left;
      throw std::bad_alloc{};
    }
    --allocations::successes_left;
  }
  void* block = std::malloc(size);
  if (block == nullptr) throw std::bad_alloc{};
  ++allocations::live;
  return block;
}

// ASan's own would not call the one above.
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  try {
    return operator new(size);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

// Overwriting the block makes a use after free show.
void operator delete(void* block) noexcept {
  if (block == nullptr) return;
  --allocations::live;
  explicit_bzero(block, malloc_usable_size(block));
  std::free(block);
}

void operator delete(void* block, size_t /*size*/) noexcept {
  operator delete(block);
}
