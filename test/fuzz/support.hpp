// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <span>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace fuzz {

using Bytes = std::span<const std::byte>;

inline void insist(bool promise) {
  if (!promise) std::abort();
}

inline bool lies_within(Bytes part, Bytes whole) {
  const std::less_equal<> in_order;
  return part.empty() || (in_order(whole.data(), part.data()) &&
                          in_order(part.data() + part.size(), whole.data() + whole.size()));
}

}  // namespace fuzz
