// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "base/iov.hpp"
#include "base/slab.hpp"
#include "rdm/wire.hpp"

namespace forkverbs::rdm {

// Bytes kept in pooled chunks of ordinary memory, so that holding a message allocates and pins nothing.
class Payload {
 public:
  static constexpr size_t chunk_bytes = 504;

  struct Chunk {
    Chunk* next;
    std::array<std::byte, chunk_bytes> bytes;
  };
  using Pool = Slab<Chunk>;

  size_t size() const noexcept { return size_; }
  size_t footprint() const noexcept { return (size_ + chunk_bytes - 1) / chunk_bytes * sizeof(Chunk); }

  // All of it, if it is no longer than a chunk.
  std::byte* front() const noexcept { return first_ != nullptr ? first_->bytes.data() : nullptr; }

  // On an empty payload. False, and still empty, if memory has run out.
  [[nodiscard]] bool allocate(Pool& pool, size_t size) noexcept {
    for (size_t room = 0; room < size; room += chunk_bytes) {
      Chunk* chunk = pool.create();
      if (chunk == nullptr) [[unlikely]] {
        release(pool);
        return false;
      }
      chunk->next = std::exchange(first_, chunk);
    }
    size_ = size;
    return true;
  }

  void release(Pool& pool) noexcept {
    while (first_ != nullptr) pool.destroy(std::exchange(first_, first_->next));
    size_ = 0;
  }

  void write(size_t offset, wire::Bytes bytes) noexcept {
    walk(offset, bytes.size(),
         [&](std::byte* start, size_t done, size_t length) { std::memcpy(start, &bytes[done], length); });
  }

  // Copies the first `length` bytes, or as many as the list has room for.
  void copy_to(IovList to, size_t length) const noexcept {
    walk(0, length,
         [&](const std::byte* start, size_t done, size_t piece) { scatter(to, done, start, piece); });
  }

 private:
  template <class Visit>
  void walk(size_t offset, size_t length, Visit visit) const noexcept {
    Chunk* chunk = first_;
    for (; offset >= chunk_bytes; offset -= chunk_bytes) chunk = chunk->next;
    for (size_t done = 0; done < length; chunk = chunk->next, offset = 0) {
      const size_t piece = std::min(length - done, chunk_bytes - offset);
      visit(&chunk->bytes[offset], done, piece);
      done += piece;
    }
  }

  Chunk* first_ = nullptr;
  size_t size_ = 0;
};

}  // namespace forkverbs::rdm
