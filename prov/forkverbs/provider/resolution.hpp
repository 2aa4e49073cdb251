// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <vector>

#include "provider/hints.hpp"

namespace forkverbs::provider {

// One reading of the caller's addresses, all in one family. Any of them may be empty.
struct SocketEnds {
  SocketAddress source;
  SocketAddress destination;
  // Where the kernel would send from, if the caller named a destination and no host to send from.
  SocketAddress routed_source;
};

// What node, service and the hints' addresses come to, before any device is considered.
struct Ends {
  uint32_t format = FI_FORMAT_UNSPEC;
  // Best first, as the resolver gave them. Empty if a datagram address was named.
  std::vector<SocketEnds> sockets;
  std::optional<UdAddress> ud_source;
  std::optional<UdAddress> ud_destination;
};

// May wait for a name server, so hold no lock.
Answer<Ends> resolve(const char* node, const char* service, const Hints& hints);

bool format_admits(uint32_t format, int family) noexcept;

// A wildcard or a loopback address, either of which stands for whatever RDMA address this host has.
bool means_this_host(const SocketAddress& address) noexcept;

}  // namespace forkverbs::provider
