// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <gtest/gtest.h>

#include <fstream>

#include "fabtests/common/connection.hpp"
#include "fabtests/common/process.hpp"
#include "prov/forkverbs/base/kernel.hpp"

namespace memory_tests {

inline constexpr size_t page = 4096;
inline constexpr size_t mebibyte = size_t{1} << 20;

inline fabtests::Options options_for(fi_ep_type type) {
  const char* address = getenv("FORKVERBS_TEST_ADDRESS");
  return {.provider = "forkverbs", .type = type, .source = address ? address : "", .caps = FI_MSG | FI_RMA};
}

inline bool kernel_allows_cache() {
  return forkverbs::kernel_keeps_pinned_pages_mapped() && !forkverbs::kernel_has_guard_regions();
}

// The kernel's own count.
inline size_t pinned_bytes() {
  std::ifstream status{"/proc/self/status"};
  std::string word;
  while (status >> word && word != "VmPin:") continue;
  size_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

// Registers and closes, which leaves an idle entry if there is a cache.
inline void use_once(const fabtests::Domain& domain, void* start, size_t size) {
  fabtests::Region{domain, start, size}.close();
}

}  // namespace memory_tests
