// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/result.hpp"
#include "base/socket_address.hpp"

namespace forkverbs::core {

// An address of any format, padded with zeros.
using RawAddress = std::array<std::byte, sizeof(SocketAddress)>;

inline RawAddress to_raw(const SocketAddress& address) noexcept {
  return std::bit_cast<RawAddress>(address);
}

inline SocketAddress to_socket_address(const RawAddress& address) noexcept {
  return std::bit_cast<SocketAddress>(address);
}

// What an address vector must know of an address format. `format` is the domain's.
struct AddressCodec {
  // The bytes that the application's address at `address` takes, even if it is not valid.
  size_t (*size)(uint32_t format, const void* address) noexcept;
  Result<RawAddress> (*parse)(uint32_t format, const void* address) noexcept;
  // The same for any two addresses of one endpoint.
  RawAddress (*identity)(const RawAddress& address) noexcept;
  SocketAddress::Text (*text)(const void* address) noexcept;
  // The address `node_step` hosts and `service_step` ports after the named one. Null if not supported.
  Result<RawAddress> (*resolve)(uint32_t format, const char* node, const char* service, size_t node_step,
                                size_t service_step) noexcept;
};

extern const AddressCodec socket_addresses;

}  // namespace forkverbs::core
