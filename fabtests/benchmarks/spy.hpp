// SPDX-License-Identifier: BSD-2-Clause
#pragma once

// The program stands in for a few library functions, and so sees what any provider asks of them.

#include <cstdint>

namespace fabtests::bench {

struct VerbsCalls {
  uint64_t send_posts = 0;
  uint64_t receive_posts = 0;
  uint64_t polls = 0;
  uint64_t completions = 0;
};

// Counts data-path calls on every open device while it lives. It costs instructions, so count those apart.
class VerbsSpy {
 public:
  VerbsSpy();
  VerbsSpy(const VerbsSpy&) = delete;
  VerbsSpy& operator=(const VerbsSpy&) = delete;
  ~VerbsSpy();

  // Since the latest spy was made.
  static const VerbsCalls& calls();
};

// Grows whenever memory is registered with a device.
uint64_t registrations();

}  // namespace fabtests::bench
