// SPDX-License-Identifier: BSD-2-Clause
#include "provider/resolution.hpp"

#include <netdb.h>

#include <algorithm>
#include <memory>

#include "base/address_forms.hpp"
#include "base/text.hpp"
#include "process/resolver.hpp"
#include "provider/abi.hpp"
#include "provider/interfaces.hpp"

namespace forkverbs::provider {
namespace {

// The candidates for one end of a connection. With none of either kind, that end was not named.
struct Side {
  std::vector<SocketAddress> sockets;
  std::optional<UdAddress> datagram;

  bool is_named() const noexcept { return !sockets.empty() || datagram.has_value(); }
};

Answer<Side> hinted_side(const char* field, uint32_t format, const void* address, size_t length) {
  if (address == nullptr) return Side{};
  // No socket address is as long as a datagram address.
  if (length == sizeof(UdAddress) && (format == FI_ADDR_IB_UD || format == FI_FORMAT_UNSPEC)) {
    UdAddress datagram;
    std::memcpy(&datagram, address, sizeof datagram);
    return Side{.datagram = datagram};
  }
  const auto socket = SocketAddress::from(address, length);
  if (!socket || !format_admits(format, socket->family())) {
    return FV_REFUSE("%s, of %zu bytes, is no address in the format that addr_format names", field, length);
  }
  return Side{.sockets = {*socket}};
}

Answer<Side> look_up(const char* node, const char* service, int lookup_flags) {
  const addrinfo wanted{.ai_flags = lookup_flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = process::look_up_name(node, service, wanted, first); error != 0) {
    if (error == EAI_MEMORY) throw std::bad_alloc{};
    return FV_REFUSE("cannot resolve \"%s\": %s", node != nullptr ? node : service, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner{first, freeaddrinfo};
  Side side;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const auto address = SocketAddress::from(entry->ai_addr, entry->ai_addrlen);
    if (address) side.sockets.push_back(*address);
  }
  if (side.sockets.empty()) return FV_REFUSE("\"%s\" has no IP address", node != nullptr ? node : service);
  return side;
}

Answer<Side> named_side(const char* node, const Hints& hints) {
  std::string text = node;
  if (hints.info.addr_format == FI_SOCKADDR_IB && text.starts_with('[')) text.insert(0, "fi_sockaddr_ib://");
  if (text.find("://") == std::string::npos) {
    return look_up(node, nullptr, (hints.flags & FI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0);
  }
  if (const auto socket = parse_socket_address(text)) return Side{.sockets = {*socket}};
  if (const auto datagram = parse_ud_address(text)) return Side{.datagram = datagram};
  return FV_REFUSE("cannot read the address \"%s\": see FI_ADDR_STR in fi_getinfo(3)", node);
}

Answer<uint16_t> resolve_service(const char* service) {
  const std::string_view text = service;
  if (text.empty()) return 0;
  if (text.find_first_not_of("+-0123456789") != std::string_view::npos && !text.starts_with("0x")) {
    return look_up(nullptr, service, AI_PASSIVE).map([](const Side& side) { return side.sockets[0].port(); });
  }
  // getaddrinfo would wrap a number that is too large.
  if (const auto port = parse_number<uint16_t>(text)) return *port;
  return FV_REFUSE("the service \"%s\" is not a port from 0 to 65535", service);
}

void set_port(Side& side, uint16_t port) {
  if (!side.is_named()) {
    side.sockets = {wildcard_address(AF_INET), wildcard_address(AF_INET6), wildcard_address(AF_IB)};
  }
  for (SocketAddress& address : side.sockets) address = address.with_port(port);
  if (side.datagram) side.datagram->service = port;
}

Answer<Ends> pair_up(uint32_t format, Side source, Side destination) {
  Ends ends{.format = format, .ud_source = source.datagram, .ud_destination = destination.datagram};
  if (source.datagram || destination.datagram) return ends;

  if (source.sockets.empty()) source.sockets.emplace_back();
  if (destination.sockets.empty()) destination.sockets.emplace_back();
  for (const SocketAddress& to : destination.sockets) {
    for (const SocketAddress& from : source.sockets) {
      if (!to.empty() && !from.empty() && to.family() != from.family()) continue;
      const bool needs_route = means_this_host(from) && !means_this_host(to) && to.family() != AF_IB;
      ends.sockets.push_back({from, to, needs_route ? route_to(to) : SocketAddress{}});
    }
  }
  if (ends.sockets.empty()) return FV_REFUSE("the source and the destination are of different families");
  return ends;
}

}  // namespace

bool format_admits(uint32_t format, int family) noexcept {
  switch (format) {
    case FI_FORMAT_UNSPEC:
    case FI_SOCKADDR: return true;
    case FI_SOCKADDR_IN: return family == AF_INET;
    case FI_SOCKADDR_IN6: return family == AF_INET6;
    case FI_SOCKADDR_IB: return family == AF_IB;
    case abi::sockaddr_ip: return family == AF_INET || family == AF_INET6;
    default: return false;
  }
}

bool means_this_host(const SocketAddress& address) noexcept {
  return address.is_wildcard() || is_loopback(address);
}

Answer<Ends> resolve(const char* node, const char* service, const Hints& hints) {
  const fi_info& given = hints.info;
  const bool names_source = (hints.flags & FI_SOURCE) != 0;
  // A node replaces the hint for its end. A service alone only sets the port of that hint.
  Answer<Side> source = node != nullptr && names_source
                            ? named_side(node, hints)
                            : hinted_side("src_addr", given.addr_format, given.src_addr, given.src_addrlen);
  if (!source) return tl::make_unexpected(source.error());
  Answer<Side> destination =
      node != nullptr && !names_source
          ? named_side(node, hints)
          : hinted_side("dest_addr", given.addr_format, given.dest_addr, given.dest_addrlen);
  if (!destination) return tl::make_unexpected(destination.error());

  if (service != nullptr) {
    const Answer<uint16_t> port = resolve_service(service);
    if (!port) return tl::make_unexpected(port.error());
    set_port(names_source || !destination->is_named() ? *source : *destination, *port);
  }
  return pair_up(given.addr_format, std::move(*source), std::move(*destination));
}

}  // namespace forkverbs::provider
