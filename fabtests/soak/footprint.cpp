// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/soak/footprint.hpp"

#include <malloc.h>

#include "fabtests/common/failure.hpp"
#include "fabtests/common/sanitizer.hpp"
#include "fabtests/fork/probes.hpp"

namespace fabtests {

Footprint Footprint::now() {
  using namespace fork_suite;
  if (FABTESTS_SANITIZED) return {.pinned = pinned_bytes(), .descriptors = open_descriptors().size()};
  const struct mallinfo2 heap = mallinfo2();
  return {.heap = heap.uordblks + heap.hblkhd,
          .resident = proc_bytes("/proc/self/status", "RssAnon"),
          .pinned = pinned_bytes(),
          .descriptors = open_descriptors().size(),
          .mappings = mapping_count()};
}

std::string Footprint::describe() const {
  const auto kib = [](size_t bytes) { return std::to_string(bytes / 1024) + " KiB, "; };
  return "heap " + kib(heap) + "resident " + kib(resident) + "pinned " + kib(pinned) +
         std::to_string(descriptors) + " descriptors, " + std::to_string(mappings) + " mappings";
}

void Footprint::require_within(const Footprint& earlier, const Footprint& allowance, const char* who) const {
  for (const auto figure : {&Footprint::heap, &Footprint::resident, &Footprint::pinned,
                            &Footprint::descriptors, &Footprint::mappings}) {
    if (this->*figure > earlier.*figure + allowance.*figure) {
      fail(std::string(who) + " grew from " + earlier.describe() + " to " + describe());
    }
  }
}

}  // namespace fabtests
