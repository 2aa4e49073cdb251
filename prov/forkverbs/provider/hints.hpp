// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "provider/offer.hpp"

namespace forkverbs::provider {

// The caller's hints with every part present. It borrows their strings and addresses.
struct Hints : Attributes {
  // `hints` may be null, and so may any of its parts.
  Hints(uint32_t version, uint64_t getinfo_flags, const fi_info* hints) noexcept;

  bool is_from_utility_provider() const noexcept;

  uint32_t api_version;
  uint64_t flags;
  fi_fabric_attr fabric{};
  // The top level, whose pointers to parts must not be followed.
  fi_info info{};
};

// The attributes that fi_getinfo returns for these hints, by the rules of fi_getinfo(3).
Answer<Attributes> narrow(const Offer& offer, const Hints& hints);

}  // namespace forkverbs::provider
