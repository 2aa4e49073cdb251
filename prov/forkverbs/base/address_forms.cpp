// SPDX-License-Identifier: BSD-2-Clause
#include "base/address_forms.hpp"

#include <arpa/inet.h>
#include <endian.h>
#include <net/if.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <string>

#include "base/text.hpp"

namespace forkverbs {
namespace {

constexpr size_t mapped_ipv4_offset = 12;
constexpr uint16_t partition_mask = 0x7fff;

template <class Form>
Form as(const SocketAddress& address) noexcept {
  Form form;
  std::memcpy(&form, address.get(), sizeof form);
  return form;
}

template <class Form>
SocketAddress address_from(const Form& form) noexcept {
  return SocketAddress::from(&form, sizeof form).value_or(SocketAddress{});
}

sockaddr_ib make_sockaddr_ib(const Gid& gid, uint16_t pkey, uint16_t port_space, uint64_t scope) noexcept {
  sockaddr_ib address{};
  address.sib_family = AF_IB;
  address.sib_pkey = pkey;
  std::memcpy(&address.sib_addr, gid.data(), gid.size());
  address.sib_sid = htobe64(uint64_t{port_space} << 16);
  address.sib_scope_id = htobe64(scope);
  return address;
}

bool parse_host(int family, std::string_view text, void* host) {
  return text.empty() || inet_pton(family, std::string{text}.c_str(), host) == 1;
}

std::optional<SocketAddress> with_parsed_port(const SocketAddress& address, std::string_view text) noexcept {
  const auto port = text.empty() ? uint16_t{0} : parse_number<uint16_t>(text);
  if (!port) return std::nullopt;
  return address.with_port(*port);
}

// Takes "[host]" and the colon after it.
std::optional<std::string_view> take_bracketed(std::string_view& text) noexcept {
  if (!text.starts_with('[') || text.find(']') == std::string_view::npos) return std::nullopt;
  const std::string_view host = take_field(text, ']').substr(1);
  if (!take_field(text, ':').empty()) return std::nullopt;
  return host;
}

std::optional<SocketAddress> parse_ipv4(std::string_view text) {
  sockaddr_in address{.sin_family = AF_INET};
  if (!parse_host(AF_INET, take_field(text, ':'), &address.sin_addr)) return std::nullopt;
  return with_parsed_port(address_from(address), text);
}

std::optional<SocketAddress> parse_ipv6(std::string_view text) {
  sockaddr_in6 address{.sin6_family = AF_INET6};
  auto host = text.starts_with(':') ? take_field(text, ':') : take_bracketed(text);
  if (!host || !parse_host(AF_INET6, take_field(*host, '%'), &address.sin6_addr)) return std::nullopt;
  if (!host->empty()) {
    address.sin6_scope_id = if_nametoindex(std::string{*host}.c_str());
    if (address.sin6_scope_id == 0) return std::nullopt;
  }
  return with_parsed_port(address_from(address), text);
}

// [GID]:P_Key:port space:scope[:port]
std::optional<SocketAddress> parse_infiniband(std::string_view text) {
  Gid gid{};
  const auto host = take_bracketed(text);
  const auto pkey = parse_number<uint16_t>(take_field(text, ':'));
  const auto port_space = parse_number<uint16_t>(take_field(text, ':'));
  const auto scope = parse_number<uint64_t>(take_field(text, ':'));
  if (!host || !parse_host(AF_INET6, *host, gid.data()) || !pkey || !port_space || !scope)
    return std::nullopt;
  const uint16_t space = *port_space != 0 ? *port_space : uint16_t{RDMA_PS_IB};
  return with_parsed_port(address_from(make_sockaddr_ib(gid, htons(*pkey), space, *scope)), text);
}

// Removes "scheme://" and any "?key=value", and returns the scheme.
std::string_view take_scheme(std::string_view& text) noexcept {
  const std::string_view scheme = take_field(text, ':');
  if (!text.starts_with("//")) return {};
  text = text.substr(0, text.find('?')).substr(2);
  return scheme;
}

}  // namespace

Gid host_bits(const SocketAddress& address) noexcept {
  Gid bits{};
  if (address.family() == AF_INET) {
    const in_addr host = as<sockaddr_in>(address).sin_addr;
    bits[mapped_ipv4_offset - 2] = bits[mapped_ipv4_offset - 1] = 0xff;
    std::memcpy(&bits[mapped_ipv4_offset], &host, sizeof host);
  } else if (address.family() == AF_INET6) {
    const in6_addr host = as<sockaddr_in6>(address).sin6_addr;
    std::memcpy(bits.data(), &host, sizeof host);
  } else if (address.family() == AF_IB) {
    const ib_addr host = as<sockaddr_ib>(address).sib_addr;
    std::memcpy(bits.data(), &host, sizeof host);
  }
  return bits;
}

bool share_prefix(const Gid& left, const Gid& right, unsigned length) noexcept {
  for (size_t i = 0; i < left.size() && length > 0; ++i) {
    const unsigned bits = std::min(length, 8U);
    if (((left[i] ^ right[i]) >> (8 - bits)) != 0) return false;
    length -= bits;
  }
  return true;
}

bool is_loopback(const SocketAddress& address) noexcept {
  constexpr Gid ipv6_loopback{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
  const Gid bits = host_bits(address);
  return address.family() == AF_INET ? bits[mapped_ipv4_offset] == IN_LOOPBACKNET : bits == ipv6_loopback;
}

bool is_link_local(const SocketAddress& address) noexcept {
  return address.family() == AF_INET6 && share_prefix(host_bits(address), Gid{0xfe, 0x80}, 10);
}

uint32_t zone_of(const SocketAddress& address) noexcept {
  if (address.family() == AF_IB) return ntohs(as<sockaddr_ib>(address).sib_pkey) & partition_mask;
  return is_link_local(address) ? as<sockaddr_in6>(address).sin6_scope_id : 0;
}

SocketAddress with_scope_of(SocketAddress address, const SocketAddress& neighbour) noexcept {
  if (!is_link_local(address) || zone_of(address) != 0) return address;
  auto scoped = as<sockaddr_in6>(address);
  scoped.sin6_scope_id = zone_of(neighbour);
  return address_from(scoped);
}

SocketAddress wildcard_address(int family) noexcept {
  if (family == AF_IB) return infiniband_address({}, 0xffff, 0);
  return address_from(sockaddr_storage{.ss_family = static_cast<sa_family_t>(family)});
}

SocketAddress infiniband_address(const Gid& gid, uint16_t pkey, uint8_t port_number) noexcept {
  return address_from(make_sockaddr_ib(gid, pkey, RDMA_PS_IB, port_number)).with_port(0);
}

std::optional<SocketAddress> parse_socket_address(std::string_view text) {
  const std::string_view scheme = take_scheme(text);
  const bool any_ip = scheme == "fi_sockaddr" || scheme == "fi_sockaddr_ip";
  if (scheme == "fi_sockaddr_in6" || (any_ip && text.starts_with('['))) return parse_ipv6(text);
  if (scheme == "fi_sockaddr_in" || any_ip) return parse_ipv4(text);
  if (scheme == "fi_sockaddr_ib") return parse_infiniband(text);
  return std::nullopt;
}

std::optional<UdAddress> parse_ud_address(std::string_view text) {
  if (take_scheme(text) != "fi_addr_ib_ud") return std::nullopt;
  const std::string_view gid_and_qp = take_field(text, '/');
  const size_t colon = gid_and_qp.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;

  Gid gid{};
  const auto qp_number = parse_number<uint32_t>(gid_and_qp.substr(colon + 1), 16);
  const auto lid = parse_number<uint16_t>(take_field(text, '/'), 16);
  const auto pkey = parse_number<uint16_t>(take_field(text, '/'), 16);
  const auto level = parse_number<uint8_t>(text, 16);
  if (!parse_host(AF_INET6, gid_and_qp.substr(0, colon), gid.data()) || !qp_number || !lid || !pkey ||
      !level) {
    return std::nullopt;
  }
  return UdAddress{.gid = gid, .qp_number = *qp_number, .lid = *lid, .pkey = *pkey, .service_level = *level};
}

}  // namespace forkverbs
