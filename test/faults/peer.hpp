// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "test/faults/site.hpp"

namespace faults {

// Obeys orders, from one client at a time, until it is killed. A port of zero is any.
[[noreturn]] void run_peer(fi_ep_type type, uint16_t port,
                           const std::function<void(const Address&)>& announce);

// A peer in a process of its own, on this host.
class LocalPeer {
 public:
  explicit LocalPeer(fi_ep_type type) : type_(type) { start(0); }

  const Address& address() const { return address_; }
  void signal(int number) const;
  void kill() { process_.value().kill(); }
  // At the same address.
  void restart();

 private:
  void start(uint16_t port);

  fi_ep_type type_;
  std::optional<Child> process_;
  Address address_;
};

Address address_of(const char* ipv4, uint16_t port);

}  // namespace faults
