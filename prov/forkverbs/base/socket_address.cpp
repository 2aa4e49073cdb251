// SPDX-License-Identifier: BSD-2-Clause
#include "base/socket_address.hpp"

#include <arpa/inet.h>
#include <endian.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <utility>

namespace forkverbs {
namespace {

// An InfiniBand service id ends in a port space and a port.
constexpr uint64_t ib_port_mask = 0xffff;
constexpr int ib_port_space_shift = 16;

}  // namespace

std::optional<SocketAddress> SocketAddress::from(const void* address, size_t length) noexcept {
  SocketAddress result;
  if (address == nullptr || length < sizeof(sa_family_t)) return std::nullopt;
  std::memcpy(&result.any_.sa_family, address, sizeof(sa_family_t));
  const size_t size = result.size();
  if (size == sizeof(sa_family_t) || size > length) return std::nullopt;
  std::memcpy(&result.ib_, address, size);
  if (result.family() == AF_INET) std::memset(result.v4_.sin_zero, 0, sizeof result.v4_.sin_zero);
  return result;
}

size_t SocketAddress::size() const noexcept {
  switch (family()) {
    case AF_INET: return sizeof v4_;
    case AF_INET6: return sizeof v6_;
    case AF_IB: return sizeof ib_;
    default: return sizeof(sa_family_t);
  }
}

std::span<const std::byte> SocketAddress::host() const noexcept {
  switch (family()) {
    case AF_INET: return std::as_bytes(std::span{&v4_.sin_addr, 1});
    case AF_INET6: return std::as_bytes(std::span{&v6_.sin6_addr, 1});
    case AF_IB: return std::as_bytes(std::span{&ib_.sib_addr, 1});
    default: return {};
  }
}

uint16_t SocketAddress::port() const noexcept {
  switch (family()) {
    case AF_INET: return ntohs(v4_.sin_port);
    case AF_INET6: return ntohs(v6_.sin6_port);
    case AF_IB: return static_cast<uint16_t>(be64toh(ib_.sib_sid) & ib_port_mask);
    default: return 0;
  }
}

SocketAddress SocketAddress::with_port(uint16_t port) const noexcept {
  SocketAddress result = *this;
  if (family() == AF_INET) result.v4_.sin_port = htons(port);
  if (family() == AF_INET6) result.v6_.sin6_port = htons(port);
  if (family() == AF_IB) {
    result.ib_.sib_sid = htobe64((be64toh(ib_.sib_sid) & ~ib_port_mask) | port);
    result.ib_.sib_sid_mask = htobe64(port == 0 ? ~ib_port_mask : ~uint64_t{0});
  }
  return result;
}

SocketAddress SocketAddress::with_service_of(const SocketAddress& called) const noexcept {
  if (family() != AF_IB || called.family() != AF_IB) return *this;
  SocketAddress result = called;
  result.ib_.sib_addr = ib_.sib_addr;
  return result;
}

bool SocketAddress::is_wildcard() const noexcept {
  switch (family()) {
    case AF_INET: return v4_.sin_addr.s_addr == htonl(INADDR_ANY);
    case AF_INET6: return IN6_IS_ADDR_UNSPECIFIED(&v6_.sin6_addr);
    case AF_IB: return ib_addr_any(&ib_.sib_addr) != 0;
    default: return true;
  }
}

SocketAddress SocketAddress::identity() const noexcept {
  SocketAddress result = *this;
  if (family() == AF_INET6) result.v6_.sin6_flowinfo = result.v6_.sin6_scope_id = 0;
  if (family() == AF_IB) {
    result.ib_.sib_flowinfo = 0;
    result.ib_.sib_pkey = 0;
    result.ib_.sib_scope_id = result.ib_.sib_sid_mask = 0;
  }
  return result;
}

uint32_t SocketAddress::format() const noexcept {
  switch (family()) {
    case AF_INET: return FI_SOCKADDR_IN;
    case AF_INET6: return FI_SOCKADDR_IN6;
    case AF_IB: return FI_SOCKADDR_IB;
    default: return FI_FORMAT_UNSPEC;
  }
}

SocketAddress::Text SocketAddress::text() const noexcept {
  std::array<char, INET6_ADDRSTRLEN> host{};
  Text text{};
  if (family() == AF_INET) {
    inet_ntop(AF_INET, &v4_.sin_addr, host.data(), host.size());
    std::snprintf(text.data(), text.size(), "fi_sockaddr_in://%s:%u", host.data(), port());
  } else if (family() == AF_INET6) {
    inet_ntop(AF_INET6, &v6_.sin6_addr, host.data(), host.size());
    std::snprintf(text.data(), text.size(), "fi_sockaddr_in6://[%s]:%u", host.data(), port());
  } else if (family() == AF_IB) {
    inet_ntop(AF_INET6, &ib_.sib_addr, host.data(), host.size());
    std::snprintf(text.data(), text.size(), "fi_sockaddr_ib://[%s]:0x%x:0x%x:0x%x:0x%x", host.data(),
                  ntohs(ib_.sib_pkey), static_cast<uint16_t>(be64toh(ib_.sib_sid) >> ib_port_space_shift),
                  static_cast<uint8_t>(be64toh(ib_.sib_scope_id)), port());
  } else {
    std::snprintf(text.data(), text.size(), "(no address)");
  }
  return text;
}

int SocketAddress::copy_to(void* buffer, size_t* length) const noexcept {
  if (length == nullptr || (buffer == nullptr && *length != 0)) return -FI_EINVAL;
  const size_t room = std::exchange(*length, size());
  if (room != 0) std::memcpy(buffer, &ib_, std::min(room, size()));
  return room < size() ? -FI_ETOOSMALL : 0;
}

size_t SocketAddress::hash() const noexcept {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&ib_), size()});
}

}  // namespace forkverbs
