// SPDX-License-Identifier: BSD-2-Clause
// The device's network interface, and RDMA netlink.
#undef _FORTIFY_SOURCE

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "test/mlx5/preload/preload.hpp"

namespace connectx {
namespace {

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

const char* interface_name() {
  return setting("CONNECTX_LINK") == "roce" ? "eth0" : "ib0";
}

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

Address parse(const char* text) {
  Address address{.v6 = {}};
  address.any.sa_family = std::strchr(text, ':') != nullptr ? AF_INET6 : AF_INET;
  if (address.any.sa_family == AF_INET6) inet_pton(AF_INET6, text, &address.v6.sin6_addr);
  if (address.any.sa_family == AF_INET) inet_pton(AF_INET, text, &address.v4.sin_addr);
  return address;
}

struct InterfaceList {
  ifaddrs entries[3];
  Address addresses[2];
  Address masks[2];
  // An IPoIB hardware address is longer than sockaddr_ll declares, and ends in the port's GID.
  sockaddr_ll link;
  uint8_t rest_of_link[12];
};

void fill(InterfaceList& list) {
  const bool is_roce = setting("CONNECTX_LINK") == "roce";
  list.link = {.sll_family = AF_PACKET, .sll_ifindex = interface_index};
  list.link.sll_halen = is_roce ? sizeof mac_address : 4 + sizeof infiniband_gid;
  auto* hardware = reinterpret_cast<uint8_t*>(&list) + offsetof(InterfaceList, link.sll_addr);
  if (is_roce) std::ranges::copy(mac_address, hardware);
  if (!is_roce) std::ranges::copy(infiniband_gid, hardware + 4);
  list.addresses[0] = parse(ipv4_address);
  list.addresses[1] = parse(ipv6_address);
  list.masks[0] = parse("255.255.255.0");
  list.masks[1] = parse("ffff:ffff:ffff:ffff::");

  char* name = const_cast<char*>(interface_name());
  constexpr unsigned up = IFF_UP | IFF_RUNNING;
  list.entries[0] = {nullptr, name, up, reinterpret_cast<sockaddr*>(&list.link)};
  if (setting("CONNECTX_LINK") == "infiniband") return;
  for (size_t i = 0; i < 2; ++i) {
    list.entries[i].ifa_next = &list.entries[i + 1];
    list.entries[i + 1] = {nullptr, name, up, &list.addresses[i].any, &list.masks[i].any};
  }
}

// Ordinary sockets use a part of the loopback network in place of the interface's subnets, so that they
// work and nothing leaves the host. The last byte of an address is kept.
struct Alias {
  const char* shown;
  const char* real;
};
constexpr Alias aliases[] = {{ipv4_address, "127.51.100.1"}, {ipv6_address, "::ffff:127.51.106.1"}};

bool move_subnet(Address& address, const char* from_text, const char* to_text) {
  const Address from = parse(from_text);
  const Address to = parse(to_text);
  if (address.any.sa_family != from.any.sa_family) return false;
  const auto move = [](auto& host, const auto& old_subnet, const auto& new_subnet) {
    if (std::memcmp(&host, &old_subnet, sizeof host - 1) != 0) return false;
    std::memcpy(&host, &new_subnet, sizeof host - 1);
    return true;
  };
  return from.any.sa_family == AF_INET ? move(address.v4.sin_addr, from.v4.sin_addr, to.v4.sin_addr)
                                       : move(address.v6.sin6_addr, from.v6.sin6_addr, to.v6.sin6_addr);
}

Address copy_of(const sockaddr* address, socklen_t size) {
  Address copy{.v6 = {}};
  if (address != nullptr) std::memcpy(&copy, address, std::min<size_t>(size, sizeof copy));
  return copy;
}

// Null for an address in neither subnet.
const Alias* make_real(Address& address) {
  for (const Alias& alias : aliases) {
    if (move_subnet(address, alias.shown, alias.real)) return &alias;
  }
  return nullptr;
}

bool stands_for_rdma_netlink(int fd) {
  const auto option = [=](int name) {
    int value = -1;
    socklen_t size = sizeof value;
    getsockopt(fd, SOL_SOCKET, name, &value, &size);
    return value;
  };
  return option(SO_DOMAIN) == AF_NETLINK && option(SO_PROTOCOL) == NETLINK_USERSOCK;
}

// Only the question about copy-on-fork has an answer, so devices are found through sysfs.
ssize_t answer_netlink(int fd, const nlmsghdr& question) {
  if (question.nlmsg_type != RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET)) {
    return errno = EOPNOTSUPP, -1;
  }
  struct {
    nlmsghdr header;
    nlattr attribute;
    uint8_t value[4];
  } answer{question, {sizeof(nlattr) + 1, RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK}, {1}};
  answer.header.nlmsg_len = sizeof answer;
  answer.header.nlmsg_flags = 0;
  sockaddr_nl own{};
  socklen_t size = sizeof own;
  auto* address = reinterpret_cast<sockaddr*>(&own);
  if (getsockname(fd, address, &size) != 0 || sendto(fd, &answer, sizeof answer, 0, address, size) < 0)
    return -1;
  return question.nlmsg_len;
}

}  // namespace
}  // namespace connectx

#pragma GCC visibility push(default)
extern "C" {

int getifaddrs(ifaddrs** first) noexcept {
  auto* list = static_cast<connectx::InterfaceList*>(std::calloc(1, sizeof(connectx::InterfaceList)));
  if (list == nullptr) return -1;
  connectx::fill(*list);
  *first = list->entries;
  return 0;
}

void freeifaddrs(ifaddrs* first) noexcept {
  std::free(first);
}

unsigned if_nametoindex(const char* name) noexcept {
  return std::strcmp(name, connectx::interface_name()) == 0 ? connectx::interface_index
                                                            : NEXT(if_nametoindex)(name);
}

char* if_indextoname(unsigned index, char name[IF_NAMESIZE]) noexcept {
  return index == connectx::interface_index ? std::strcpy(name, connectx::interface_name())
                                            : NEXT(if_indextoname)(index, name);
}

int bind(int fd, const sockaddr* address, socklen_t size) noexcept {
  connectx::Address real = connectx::copy_of(address, size);
  if (connectx::make_real(real) == nullptr) return NEXT(bind)(fd, address, size);
  return NEXT(bind)(fd, &real.any, std::min<socklen_t>(size, sizeof real));
}

int connect(int fd, const sockaddr* address, socklen_t size) {
  connectx::Address real = connectx::copy_of(address, size);
  const connectx::Alias* alias = connectx::make_real(real);
  if (alias == nullptr) return NEXT(connect)(fd, address, size);
  // The source would otherwise be 127.0.0.1. This fails, harmlessly, on a socket that is bound.
  const connectx::Address source = connectx::parse(alias->real);
  static_cast<void>(NEXT(bind)(fd, &source.any, sizeof source));
  return NEXT(connect)(fd, &real.any, std::min<socklen_t>(size, sizeof real));
}

int getsockname(int fd, sockaddr* address, socklen_t* size) noexcept {
  const socklen_t room = *size;
  if (NEXT(getsockname)(fd, address, size) != 0) return -1;
  if (*size > room) return 0;
  connectx::Address shown = connectx::copy_of(address, *size);
  for (const connectx::Alias& alias : connectx::aliases) {
    if (connectx::move_subnet(shown, alias.real, alias.shown)) std::memcpy(address, &shown, *size);
  }
  return 0;
}

int socket(int family, int type, int protocol) noexcept {
  if (family != AF_NETLINK || protocol != NETLINK_RDMA) return NEXT(socket)(family, type, protocol);
  if (connectx::setting("CONNECTX_COPY_ON_FORK") == "0") return errno = EPROTONOSUPPORT, -1;
  // Every kernel refuses this type with one error, so any other comes from a filter that the program set.
  if (NEXT(socket)(family, SOCK_STREAM, protocol) < 0 && errno != ESOCKTNOSUPPORT) return -1;
  return NEXT(socket)(family, type, NETLINK_USERSOCK);
}

ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  const bool is_netlink =
      connectx::copy_of(static_cast<const sockaddr*>(message->msg_name), message->msg_namelen)
          .any.sa_family == AF_NETLINK;
  if (!is_netlink || !connectx::stands_for_rdma_netlink(fd)) return NEXT(sendmsg)(fd, message, flags);
  return connectx::answer_netlink(fd, *static_cast<const nlmsghdr*>(message->msg_iov[0].iov_base));
}

}  // extern "C"
#pragma GCC visibility pop
