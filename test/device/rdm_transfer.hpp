// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fi_eq.h>
#include <sys/uio.h>

#include <optional>
#include <vector>

#include "fabtests/common/memory.hpp"

namespace rdm_test {

using Bytes = std::vector<std::byte>;

// Bytes that differ from those of every other call.
Bytes fresh_bytes(size_t size);

// One CQ entry. `err` is 0 unless it came from fi_cq_readerr.
struct Completion : fi_cq_err_entry {
  fi_addr_t source = FI_ADDR_NOTAVAIL;
  fabtests::Address error_data;
};

// The buffer of one operation, its context, and the completions that name it. The buffer lies in unaligned
// pieces with fences between them, so that a stray write shows.
class Transfer : public fi_context2 {
 public:
  // Starts blank.
  Transfer(size_t size, size_t pieces);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  void register_with(const fabtests::Domain& domain, uint64_t access);
  fabtests::Region& region() { return region_.value(); }
  fabtests::RemoteSlice remote(size_t piece = 0) const;

  size_t size() const { return size_; }
  size_t pieces() const { return iov_.size(); }
  const iovec* iov() const { return iov_.data(); }
  // Null unless it is registered.
  void** descs() { return descs_.empty() ? nullptr : descs_.data(); }
  void* desc() const { return descs_.empty() ? nullptr : descs_[0]; }
  std::byte* data() const { return static_cast<std::byte*>(iov_[0].iov_base); }

  // Stores the bytes, and remembers them as payload().
  void fill(Bytes bytes);
  const Bytes& payload() const { return payload_; }
  // Overwrites the buffer, as an application may once it has it back.
  void reuse();
  // True if the buffer starts with these bytes, as far as they fit, and all else is blank.
  bool holds(const Bytes& bytes) const;

  std::vector<Completion> completions;
  // How many of them the test has looked at.
  size_t taken = 0;

 private:
  void scatter(const Bytes& bytes, Bytes& storage) const;

  size_t size_;
  Bytes storage_;
  Bytes payload_;
  std::vector<iovec> iov_;
  std::vector<void*> descs_;
  std::optional<fabtests::Region> region_;
};

}  // namespace rdm_test
