// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/registration.hpp"

namespace forkverbs::memory {

// Keeps a range registered for as long as it lives.
class Lease {
 public:
  uint32_t lkey() const noexcept { return registration_.lkey(); }
  uint32_t rkey() const noexcept { return registration_.rkey(); }
  void reset() noexcept { registration_ = {}; }
  explicit operator bool() const noexcept { return static_cast<bool>(registration_); }

 private:
  friend class Cache;
  Registration registration_;
};

class Cache {
 public:
  explicit Cache(ProtectionDomain& domain) noexcept : domain_{domain} {}

  Result<Lease> acquire(const void* start, size_t length, int access) noexcept {
    Lease lease;
    FV_TRY_ASSIGN(lease.registration_,
                  Registration::create(domain_, const_cast<void*>(start), length, access));
    return lease;
  }

  bool evict_idle() noexcept { return false; }

 private:
  ProtectionDomain& domain_;
};

}  // namespace forkverbs::memory
