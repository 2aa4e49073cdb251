// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <netdb.h>

#include "process/locks.hpp"

namespace forkverbs::process {

// getaddrinfo, which a fork waits for: a child would inherit the C library's resolver locks held.
inline int look_up_name(const char* node, const char* service, const addrinfo& hints,
                        addrinfo*& found) noexcept {
  const Section<Rank::resolver> section;
  return getaddrinfo(node, service, &hints, &found);
}

}  // namespace forkverbs::process
