// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <span>

#include "fabtests/common/process.hpp"
#include "test/device/rdm_fixture.hpp"

namespace rdm_test {

// This process's mappings of the provider's shared memory. A connection's two rings are one mapping, with the
// caller's first.
std::vector<std::span<std::byte>> mapped_rings();
std::vector<std::span<std::byte>> mapped_doorbells();

// A child with an endpoint of its own, which knows its parent's.
class Peer {
 public:
  struct Side {
    Network& network;
    Node& node;
    fi_addr_t parent;
    const fabtests::Channel& channel;

    // Makes progress until the parent says more.
    void serve() const;
  };

  // `prepare` runs before the child opens its endpoint.
  Peer(Node& parent, const std::function<void(const Side&)>& body, const std::function<void()>& prepare = {});

  fabtests::Child child;
  const fabtests::Address name;
  // In the parent's address vector.
  const fi_addr_t address;
};

class LocalTest : public RdmTest {
 protected:
  // Makes progress until the child has said something.
  template <class T = char>
  T hear(const Peer& peer) {
    until("the child", [&] { return peer.child.channel().readable(); });
    return peer.child.channel().receive<T>();
  }
  void join(Peer& peer);

  Node& a = add();
};

// Bytes that a parent and its child can both make.
Bytes numbered_bytes(size_t size, uint64_t number);
Transfer& send_numbered(Node& from, fi_addr_t to, size_t size, uint64_t number, uint64_t flags = 0);
void receive_numbered(Network& network, Node& node, size_t size, uint64_t number);

}  // namespace rdm_test
