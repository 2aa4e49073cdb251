// SPDX-License-Identifier: BSD-2-Clause
#include "test/device/rdm_shm_fixture.hpp"

#include <unistd.h>

#include <fstream>

namespace rdm_test {
namespace {

std::vector<std::span<std::byte>> shared_mappings(bool are_rings) {
  std::vector<std::span<std::byte>> found;
  std::ifstream maps{"/proc/self/maps"};
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:forkverbs ") == std::string::npos) continue;
    const size_t start = std::stoul(line, nullptr, 16);
    const size_t size = std::stoul(line.substr(line.find('-') + 1), nullptr, 16) - start;
    if ((size > static_cast<size_t>(getpagesize())) == are_rings)
      found.emplace_back(reinterpret_cast<std::byte*>(start), size);
  }
  return found;
}

}  // namespace

std::vector<std::span<std::byte>> mapped_rings() {
  return shared_mappings(true);
}

std::vector<std::span<std::byte>> mapped_doorbells() {
  return shared_mappings(false);
}

void Peer::Side::serve() const {
  network.until("the parent", [this] { return channel.readable(); });
  channel.await();
}

Peer::Peer(Node& parent, const std::function<void(const Side&)>& body, const std::function<void()>& prepare)
    : child{[&](const fabtests::Channel& channel) {
        if (prepare) prepare();
        Network network;
        Node& node = network.add();
        channel.send(node.name());
        body({network, node, node.address_of(parent.name()), channel});
      }},
      name{child.channel().receive<fabtests::Address>()},
      address{parent.address_of(name)} {}

void LocalTest::join(Peer& peer) {
  until("the child to end", [&] { return peer.child.finished(); });
  peer.child.join();
}

Bytes numbered_bytes(size_t size, uint64_t number) {
  Bytes bytes(size);
  fabtests::fill_pattern({bytes.data(), size}, number);
  return bytes;
}

Transfer& send_numbered(Node& from, fi_addr_t to, size_t size, uint64_t number, uint64_t flags) {
  Transfer& sent = from.blank(size);
  sent.fill(numbered_bytes(size, number));
  from.post([&] { return from.try_send(to, {.size = size, .tag = number, .flags = flags}, sent); });
  return sent;
}

void receive_numbered(Network& network, Node& node, size_t size, uint64_t number) {
  Transfer& received = node.receive({.size = size, .tag = number});
  network.succeed(received);
  fabtests::require(received.holds(numbered_bytes(size, number)), "a message has the wrong bytes");
}

}  // namespace rdm_test
