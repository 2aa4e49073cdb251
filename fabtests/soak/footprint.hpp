// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <string>

namespace fabtests {

// What a process holds, for telling whether it grows.
struct Footprint {
  size_t heap = 0;
  size_t resident = 0;
  size_t pinned = 0;
  size_t descriptors = 0;
  size_t mappings = 0;

  static Footprint now();
  std::string describe() const;
  // Throws unless each figure is at most the earlier one plus its allowance.
  void require_within(const Footprint& earlier, const Footprint& allowance, const char* who) const;
};

}  // namespace fabtests
