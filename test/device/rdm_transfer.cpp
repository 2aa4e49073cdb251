// SPDX-License-Identifier: BSD-2-Clause
#include "test/device/rdm_transfer.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace rdm_test {
namespace {

constexpr size_t fence = 37;
constexpr std::byte blank{0xee};

std::atomic<uint64_t> next_seed{1};

}  // namespace

Bytes fresh_bytes(size_t size) {
  Bytes bytes(size);
  if (size != 0) fabtests::fill_pattern({bytes.data(), size}, next_seed++);
  return bytes;
}

Transfer::Transfer(size_t size, size_t pieces)
    : fi_context2{}, size_(size), storage_(size + (pieces + 1) * fence, blank) {
  std::byte* next = storage_.data() + fence;
  size_t left = size;
  for (size_t piece = 0; piece < pieces; ++piece) {
    // Unequal lengths, so that two lists of pieces seldom share a boundary.
    const size_t length = piece + 1 == pieces ? left : left / (pieces + 1);
    iov_.push_back({next, length});
    next += length + fence;
    left -= length;
  }
}

void Transfer::register_with(const fabtests::Domain& domain, uint64_t access) {
  // From the first piece to the last, so that a single piece has exact bounds.
  const size_t span = std::max<size_t>(storage_.size() - 2 * fence, 1);
  descs_.assign(pieces(), region_.emplace(domain, data(), span, access).slice().desc);
}

fabtests::RemoteSlice Transfer::remote(size_t piece) const {
  return region_.value().remote(static_cast<std::byte*>(iov_[piece].iov_base) - data());
}

void Transfer::scatter(const Bytes& bytes, Bytes& storage) const {
  size_t done = 0;
  for (const iovec& piece : iov_) {
    const size_t length = std::min(piece.iov_len, bytes.size() - done);
    const size_t offset = static_cast<std::byte*>(piece.iov_base) - storage_.data();
    if (length != 0) std::memcpy(&storage[offset], &bytes[done], length);
    done += length;
  }
}

void Transfer::fill(Bytes bytes) {
  payload_ = std::move(bytes);
  scatter(payload_, storage_);
}

void Transfer::reuse() {
  std::fill(storage_.begin(), storage_.end(), blank);
}

bool Transfer::holds(const Bytes& bytes) const {
  Bytes expected(storage_.size(), blank);
  scatter(bytes, expected);
  return std::memcmp(expected.data(), storage_.data(), storage_.size()) == 0;
}

}  // namespace rdm_test
