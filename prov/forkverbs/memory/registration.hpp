// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/fork_guard.hpp"
#include "memory/own_pages.hpp"
#include "memory/protection_domain.hpp"

namespace forkverbs::memory {

// Registered memory that is safe across a fork.
class Registration {
 public:
  // These log nothing, since a caller may have another way. See explain_failure.
  static Result<Registration> create(ProtectionDomain& domain, void* start, size_t length,
                                     int access) noexcept;
  static Result<Registration> create(ProtectionDomain& domain, const OwnPages& pages, int access) noexcept;

  Registration() = default;
  Registration(Registration&& other) noexcept { *this = std::move(other); }
  Registration& operator=(Registration&& other) noexcept;
  ~Registration() { reset(); }

  uint32_t lkey() const noexcept { return mr_->lkey; }
  uint32_t rkey() const noexcept { return mr_->rkey; }
  explicit operator bool() const noexcept { return static_cast<bool>(mr_); }
  void reset() noexcept;

 private:
  Status pin(ProtectionDomain& domain, Range bytes, int access) noexcept;

  ForkGuard guard_;
  verbs::Mr mr_;
  size_t pinned_bytes_ = 0;
  process::Origin origin_;
};

// Logs why `length` bytes could not be registered, and the limit to raise.
[[gnu::cold]] void explain_failure(int error, size_t length) noexcept;

}  // namespace forkverbs::memory
