// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstring>

#include "base/ud_address.hpp"
#include "core/address_codec.hpp"

namespace forkverbs::dgram {

static_assert(sizeof(UdAddress) <= sizeof(core::RawAddress));

// `bytes` need not be aligned.
inline UdAddress address_at(const void* bytes) noexcept {
  UdAddress address;
  std::memcpy(&address, bytes, sizeof address);
  return address;
}

}  // namespace forkverbs::dgram
