// SPDX-License-Identifier: BSD-2-Clause

// Allocates the objects that are aligned to a cache line. The plugin does not export these operators, so they
// serve its own code alone. The usual ones call memalign, which before glibc 2.38 cannot reuse a block that
// it has freed, so that a program which opens and closes endpoints would grow.
#include <cstddef>
#include <cstdint>
#include <new>

namespace {

// The block is aligned for a pointer, so there is room for its own address before the object.
void* place_in(void* block, size_t alignment) noexcept {
  auto* const object =
      reinterpret_cast<void**>((reinterpret_cast<uintptr_t>(block) + alignment) & ~(alignment - 1));
  object[-1] = block;
  return object;
}

}  // namespace

void* operator new(size_t size, std::align_val_t alignment) {
  return place_in(::operator new(size + static_cast<size_t>(alignment)), static_cast<size_t>(alignment));
}

void* operator new(size_t size, std::align_val_t alignment, const std::nothrow_t& tag) noexcept {
  void* const block = ::operator new(size + static_cast<size_t>(alignment), tag);
  return block != nullptr ? place_in(block, static_cast<size_t>(alignment)) : nullptr;
}

void operator delete(void* object, std::align_val_t /*alignment*/) noexcept {
  if (object != nullptr) ::operator delete(static_cast<void**>(object)[-1]);
}

void operator delete(void* object, size_t /*size*/, std::align_val_t alignment) noexcept {
  ::operator delete(object, alignment);
}
