// SPDX-License-Identifier: BSD-2-Clause
#include "provider/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netpacket/packet.h>

#include <algorithm>
#include <bit>
#include <memory>

#include "base/address_forms.hpp"
#include "base/text.hpp"
#include "process/descriptor.hpp"
#include "process/locks.hpp"

namespace forkverbs::provider {
namespace {

// Four bytes of flags and QP number, then the port's GID.
constexpr size_t ipoib_address_size = 20;

void note_link(Interface& interface, const sockaddr* address) noexcept {
  const auto* link = reinterpret_cast<const sockaddr_ll*>(address);
  // The C library allocates more than sll_addr declares.
  const auto* bytes = reinterpret_cast<const uint8_t*>(address) + offsetof(sockaddr_ll, sll_addr);
  const size_t skipped = link->sll_halen == ipoib_address_size ? ipoib_address_size - sizeof(Gid) : 0;
  interface.index = static_cast<unsigned>(link->sll_ifindex);
  std::memcpy(interface.hardware.data(), bytes + skipped, std::min(link->sll_halen - skipped, sizeof(Gid)));
}

unsigned prefix_length(const sockaddr* netmask) noexcept {
  const auto mask = SocketAddress::from(netmask);
  if (!mask) return 8 * sizeof(Gid);
  const Gid bits = host_bits(*mask);
  // The prefix that maps IPv4 into IPv6 starts with ten zero bytes.
  unsigned length = mask->family() == AF_INET ? 80 : 0;
  for (const uint8_t byte : bits) length += static_cast<unsigned>(std::popcount(byte));
  return length;
}

Interface& find_or_add(std::vector<Interface>& interfaces, std::string_view label) {
  const std::string_view name = take_field(label, ':');
  for (Interface& interface : interfaces) {
    if (interface.name == name) return interface;
  }
  return interfaces.emplace_back(Interface{.name = std::string{name}});
}

}  // namespace

Gid to_gid(const ibv_gid& gid) noexcept {
  return std::to_array(gid.raw);
}

Result<std::vector<Interface>> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return fail_errno();
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner{first, freeifaddrs};

  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    Interface& interface = find_or_add(interfaces, entry->ifa_name);
    if (entry->ifa_addr->sa_family == AF_PACKET) {
      note_link(interface, entry->ifa_addr);
    } else if (const auto address = SocketAddress::from(entry->ifa_addr)) {
      interface.addresses.push_back({*address, prefix_length(entry->ifa_netmask)});
    }
  }
  return interfaces;
}

std::vector<LocalAddress> addresses_of_port(std::span<const Interface> interfaces,
                                            std::span<const ibv_gid_entry> gids, bool is_roce) {
  std::vector<LocalAddress> found;
  for (const Interface& interface : interfaces) {
    for (const LocalAddress& local : interface.addresses) {
      const Gid wanted = is_roce ? host_bits(local.address) : interface.hardware;
      const auto matches = [&](const ibv_gid_entry& entry) {
        const bool on_other_link =
            is_roce && entry.ndev_ifindex != 0 && entry.ndev_ifindex != interface.index;
        return to_gid(entry.gid) == wanted && !on_other_link;
      };
      if (wanted != Gid{} && std::any_of(gids.begin(), gids.end(), matches)) found.push_back(local);
    }
  }
  return found;
}

SocketAddress route_to(const SocketAddress& destination) noexcept {
  constexpr uint16_t discard_port = 9;
  const SocketAddress target = destination.with_port(discard_port);
  sockaddr_storage source{};
  socklen_t size = sizeof source;

  const process::ControlSection section;
  process::Descriptor probe;
  if (!probe.assign(socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0)) ||
      connect(probe.get(), target.get(), static_cast<socklen_t>(target.size())) != 0 ||
      getsockname(probe.get(), reinterpret_cast<sockaddr*>(&source), &size) != 0) {
    return {};
  }
  return SocketAddress::from(&source, size).value_or(SocketAddress{}).with_port(0);
}

std::vector<std::string> filter_names(const std::vector<std::string>& names, std::string_view filter) {
  if (filter.empty()) return names;
  std::vector<std::string> kept;
  for (const std::string& name : names) {
    for (std::string_view rest = filter; !rest.empty();) {
      const std::string_view item = take_field(rest, ',');
      const auto is_item = [=](const std::string& other) { return equal_in_any_case(other, item); };
      const bool is_whole = std::any_of(names.begin(), names.end(), is_item);
      if (!item.empty() && (is_whole ? is_item(name) : starts_with_any_case(name, item))) {
        kept.push_back(name);
        break;
      }
    }
  }
  return kept;
}

}  // namespace forkverbs::provider
