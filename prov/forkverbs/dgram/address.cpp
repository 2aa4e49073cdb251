// SPDX-License-Identifier: BSD-2-Clause
#include "dgram/address.hpp"

#include <arpa/inet.h>

#include <cstdio>

#include "dgram/open.hpp"

namespace forkverbs::dgram {
namespace {

// Queue pairs 0 and 1 belong to the subnet's management, and a number has 24 bits.
constexpr uint32_t first_qp_number = 2;
constexpr uint32_t last_qp_number = 0xffffff;

core::RawAddress to_raw(const UdAddress& address) noexcept {
  core::RawAddress raw{};
  std::memcpy(raw.data(), &address, sizeof address);
  return raw;
}

size_t size(uint32_t /*format*/, const void* /*address*/) noexcept {
  return sizeof(UdAddress);
}

Result<core::RawAddress> parse(uint32_t /*format*/, const void* bytes) noexcept {
  UdAddress address = address_at(bytes);
  if ((address.gid == Gid{} && address.lid == 0) || address.qp_number < first_qp_number ||
      address.qp_number > last_qp_number) {
    FV_WARN(FI_LOG_AV, "not the address of a datagram endpoint: insert what the peer's fi_getname gave");
    return fail(FI_EADDRNOTAVAIL);
  }
  address.padding = {};
  return to_raw(address);
}

core::RawAddress identity(const core::RawAddress& raw) noexcept {
  const UdAddress address = address_at(raw.data());
  return to_raw({.gid = address.gid, .qp_number = address.qp_number, .lid = address.lid});
}

SocketAddress::Text text(const void* bytes) noexcept {
  const UdAddress address = address_at(bytes);
  std::array<char, INET6_ADDRSTRLEN> gid{};
  inet_ntop(AF_INET6, address.gid.data(), gid.data(), gid.size());
  SocketAddress::Text result{};
  std::snprintf(result.data(), result.size(), "fi_addr_ib_ud://%s:%x/%x/%x/%x", gid.data(), address.qp_number,
                address.lid, address.pkey, address.service_level);
  return result;
}

}  // namespace

constinit const core::AddressCodec addresses{
    .size = size, .parse = parse, .identity = identity, .text = text};

}  // namespace forkverbs::dgram
