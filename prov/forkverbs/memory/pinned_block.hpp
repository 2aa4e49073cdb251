// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/own_pages.hpp"
#include "memory/registration.hpp"

namespace forkverbs::memory {

// Registered memory for the provider's buffer pools. A fork never copies it: a child finds zeroes there.
class PinnedBlock {
 public:
  // Logs nothing. See explain_failure.
  static Result<PinnedBlock> create(ProtectionDomain& domain, size_t bytes,
                                    int access = IBV_ACCESS_LOCAL_WRITE) noexcept;

  PinnedBlock() = default;
  PinnedBlock(PinnedBlock&&) = default;
  PinnedBlock& operator=(PinnedBlock&& other) noexcept;
  ~PinnedBlock() = default;

  std::byte* data() const noexcept { return pages_.data(); }
  size_t size() const noexcept { return pages_.size(); }
  uint32_t lkey() const noexcept { return registration_.get()->lkey; }
  uint32_t rkey() const noexcept { return registration_.get()->rkey; }
  explicit operator bool() const noexcept { return static_cast<bool>(registration_); }

 private:
  OwnPages pages_;
  Registration registration_;
};

}  // namespace forkverbs::memory
