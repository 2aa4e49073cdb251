// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <cstdint>

#include "memory/protection_domain.hpp"

namespace forkverbs::memory {

// Registered memory that is safe across a fork.
class Registration {
 public:
  // Logs nothing, since a caller may have another way. See explain_failure.
  static Result<Registration> create(ProtectionDomain& domain, void* start, size_t length,
                                     int access) noexcept;

  uint32_t lkey() const noexcept { return mr_->lkey; }
  uint32_t rkey() const noexcept { return mr_->rkey; }
  explicit operator bool() const noexcept { return static_cast<bool>(mr_); }

 private:
  verbs::Mr mr_;
};

// Logs why `length` bytes could not be registered, and the limit to raise.
[[gnu::cold]] void explain_failure(int error, size_t length) noexcept;

}  // namespace forkverbs::memory
