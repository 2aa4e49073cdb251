// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "fabtests/common/domain.hpp"

namespace fabtests {

// Local memory, as a transfer names it.
struct Slice {
  void* data = nullptr;
  size_t size = 0;
  void* desc = nullptr;

  Slice part(size_t offset, size_t length) const { return {static_cast<char*>(data) + offset, length, desc}; }
};

// Remote memory, as an RMA call names it.
struct RemoteSlice {
  uint64_t address = 0;
  uint64_t key = 0;
};

// Bytes that depend on the seed and on their offset, so that stale, shifted and foreign data all show.
void fill_pattern(Slice slice, uint64_t seed);
bool has_pattern(Slice slice, uint64_t seed);
// Throws, naming the first wrong byte.
void check_pattern(Slice slice, uint64_t seed, const char* what);

// Anonymous memory. `flags` has MAP_PRIVATE or MAP_SHARED, and perhaps MAP_HUGETLB.
class Mapping {
 public:
  explicit Mapping(size_t size, int flags = MAP_PRIVATE);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  char* data() const { return data_; }
  size_t size() const { return size_; }
  Slice slice() const { return {data_, size_, nullptr}; }

 private:
  size_t size_;
  char* data_;
};

inline constexpr uint64_t local_access = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
inline constexpr uint64_t any_access = local_access | FI_REMOTE_READ | FI_REMOTE_WRITE;

// A registration of the caller's memory.
class Region {
 public:
  Region(const Domain& domain, void* data, size_t size, uint64_t access = local_access);

  fid_mr* get() const { return mr_.get(); }
  char* data() const { return static_cast<char*>(whole_.data); }
  size_t size() const { return whole_.size; }
  // The descriptor is the one read at registration.
  Slice slice() const { return whole_; }
  Slice slice(size_t offset, size_t length) const { return whole_.part(offset, length); }
  // The key is read afresh. The address is an offset unless the domain has FI_MR_VIRT_ADDR.
  RemoteSlice remote(size_t offset = 0) const;
  // As the destructor, but throws if the close fails.
  void close();

 private:
  Fid<fid_mr> mr_;
  Slice whole_;
  uint64_t remote_base_;
};

// Fresh pages, registered.
class Buffer : private Mapping, public Region {
 public:
  Buffer(const Domain& domain, size_t size, uint64_t access = local_access, int flags = MAP_PRIVATE)
      : Mapping(size, flags), Region(domain, Mapping::data(), size, access) {}

  using Region::data;
  using Region::size;
  using Region::slice;
};

}  // namespace fabtests
