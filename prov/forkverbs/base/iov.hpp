// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/copy_short.hpp"

namespace forkverbs {

using IovList = std::span<const iovec>;

inline iovec make_iov(const void* base, size_t length) noexcept {
  return {const_cast<void*>(base), length};
}

// Saturates, so that an overflow cannot pass for a small message.
inline size_t total_length(IovList list) noexcept {
  size_t total = 0;
  for (const iovec& part : list) {
    if (__builtin_add_overflow(total, part.iov_len, &total)) return SIZE_MAX;
  }
  return total;
}

inline bool has_null_part(IovList list) noexcept {
  for (const iovec& part : list) {
    if (part.iov_base == nullptr && part.iov_len != 0) return true;
  }
  return false;
}

// Calls `visit(index, start, length)` for each piece of the `length` bytes at `offset` that the list has.
template <class Visit>
void for_each_piece(IovList list, size_t offset, size_t length, Visit visit) noexcept {
  for (size_t i = 0; i < list.size() && length > 0; ++i) {
    if (offset >= list[i].iov_len) {
      offset -= list[i].iov_len;
      continue;
    }
    const size_t piece = std::min(list[i].iov_len - offset, length);
    visit(i, static_cast<std::byte*>(list[i].iov_base) + offset, piece);
    offset = 0;
    length -= piece;
  }
}

inline bool is_in_first_part(IovList list, size_t offset, size_t length) noexcept {
  return !list.empty() && offset + length <= list[0].iov_len;
}

[[gnu::noinline]] inline void gather_pieces(std::byte* to, IovList from, size_t offset,
                                            size_t length) noexcept {
  for_each_piece(from, offset, length, [&](size_t, const std::byte* start, size_t piece) {
    std::memcpy(to, start, piece);
    to += piece;
  });
}

[[gnu::noinline]] inline void scatter_pieces(IovList to, size_t offset, const std::byte* from,
                                             size_t length) noexcept {
  for_each_piece(to, offset, length, [&](size_t, std::byte* start, size_t piece) {
    std::memcpy(start, from, piece);
    from += piece;
  });
}

[[gnu::always_inline]] inline void gather(std::byte* to, IovList from, size_t offset,
                                          size_t length) noexcept {
  if (length == 0) return;
  if (!is_in_first_part(from, offset, length)) [[unlikely]]
    return gather_pieces(to, from, offset, length);
  copy_short(to, static_cast<const std::byte*>(from[0].iov_base) + offset, length);
}

// Drops what the list has no room for.
[[gnu::always_inline]] inline void scatter(IovList to, size_t offset, const std::byte* from,
                                           size_t length) noexcept {
  if (!is_in_first_part(to, offset, length)) [[unlikely]]
    return scatter_pieces(to, offset, from, length);
  copy_short(static_cast<std::byte*>(to[0].iov_base) + offset, from, length);
}

}  // namespace forkverbs
