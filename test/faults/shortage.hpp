// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <functional>
#include <vector>

namespace faults {

// Something that runs out after a chosen amount.
struct Shortage {
  const char* name;
  // Leaves enough for `amount` units, starting from none.
  void (*begin)(size_t amount);
  // Returns whether it is known to have refused something. A limit that the kernel enforces does not know.
  bool (*end)();
};

// Those that this build can cause.
std::vector<Shortage> shortages();

}  // namespace faults
