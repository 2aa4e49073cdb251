// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "fabtests/common/domain.hpp"
#include "fabtests/common/process.hpp"

namespace fabtests::fork_suite {

// What a server that has started says of itself.
struct Greeting {
  Address address;
  fi_ep_type type = FI_EP_UNSPEC;
  char provider[64] = {};
  char domain[64] = {};
  // Why it did not start, or empty.
  char error[256] = {};
};

// Sends a Greeting, then answers requests until the channel closes. It never forks.
void serve(const Options& options, const Channel& channel);

}  // namespace fabtests::fork_suite
