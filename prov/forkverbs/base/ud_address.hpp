// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace forkverbs {

using Gid = std::array<uint8_t, 16>;

// FI_ADDR_IB_UD, laid out as the stock verbs provider exchanges it.
struct UdAddress {
  Gid gid{};
  uint32_t qp_number = 0;
  uint16_t lid = 0;
  // In network byte order, unlike the other numbers.
  uint16_t pkey = 0;
  uint16_t service = 0;
  uint8_t service_level = 0;
  std::array<uint8_t, 5> padding{};

  bool operator==(const UdAddress&) const = default;
};
static_assert(sizeof(UdAddress) == 32);

// A received datagram starts with room for the global routing header.
inline constexpr size_t ud_prefix_size = 40;

}  // namespace forkverbs
