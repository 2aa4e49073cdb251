// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/memory.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <string>

#include "fabtests/common/failure.hpp"

namespace fabtests {
namespace {

constexpr size_t word_size = sizeof(uint64_t);

// For providers that let the application choose keys.
std::atomic<uint64_t> next_key{1};

uint64_t pattern_word(uint64_t seed, size_t offset) {
  const uint64_t mixed = ((seed + 1) * 0xd1342543de82ef95 + offset) * 0x9e3779b97f4a7c15;
  return mixed ^ (mixed >> 32);
}

size_t first_wrong_byte(Slice slice, uint64_t seed) {
  const auto* bytes = static_cast<const char*>(slice.data);
  size_t offset = 0;
  for (; offset + word_size <= slice.size; offset += word_size) {
    const uint64_t word = pattern_word(seed, offset);
    if (std::memcmp(bytes + offset, &word, word_size) != 0) break;
  }
  const uint64_t word = pattern_word(seed, offset);
  const char* end = bytes + std::min(offset + word_size, slice.size);
  return std::mismatch(bytes + offset, end, reinterpret_cast<const char*>(&word)).first - bytes;
}

}  // namespace

void fill_pattern(Slice slice, uint64_t seed) {
  auto* bytes = static_cast<char*>(slice.data);
  size_t offset = 0;
  for (; offset + word_size <= slice.size; offset += word_size) {
    const uint64_t word = pattern_word(seed, offset);
    std::memcpy(bytes + offset, &word, word_size);
  }
  const uint64_t word = pattern_word(seed, offset);
  if (offset < slice.size) std::memcpy(bytes + offset, &word, slice.size - offset);
}

bool has_pattern(Slice slice, uint64_t seed) {
  return first_wrong_byte(slice, seed) == slice.size;
}

void check_pattern(Slice slice, uint64_t seed, const char* what) {
  const size_t wrong = first_wrong_byte(slice, seed);
  if (wrong == slice.size) return;
  fail(std::string(what) + ": wrong data at byte " + std::to_string(wrong) + " of " +
       std::to_string(slice.size));
}

Mapping::Mapping(size_t size, int flags)
    : size_(size),
      data_(static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0))) {
  if (data_ == MAP_FAILED) fail("mmap", errno);
}

Mapping::~Mapping() {
  munmap(data_, size_);
}

Region::Region(const Domain& domain, void* data, size_t size, uint64_t access)
    : remote_base_(domain.has_mr_mode(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(data) : 0) {
  const uint64_t key = domain.has_mr_mode(FI_MR_PROV_KEY) ? 0 : next_key++;
  fid_mr* mr = nullptr;
  check(fi_mr_reg(domain.get(), data, size, access, 0, key, 0, &mr, nullptr), "fi_mr_reg");
  mr_.reset(mr);
  whole_ = {data, size, fi_mr_desc(mr)};
}

RemoteSlice Region::remote(size_t offset) const {
  return {remote_base_ + offset, fi_mr_key(mr_.get())};
}

void Region::close() {
  check(close_fid(mr_), "closing an MR");
}

}  // namespace fabtests
