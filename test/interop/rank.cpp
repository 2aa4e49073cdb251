// SPDX-License-Identifier: BSD-2-Clause
#include "test/interop/rank.hpp"

namespace interop {

void Rank::barrier() {
  const size_t everyone = ++barriers_ * count();
  ++board_.arrivals;
  until("the other ranks", [&] { return board_.arrivals >= everyone; });
}

Node& Rank::usual_node() {
  if (usual_ == nullptr) usual_ = &add();
  return *usual_;
}

Link Rank::link(Node& node, size_t sender) {
  require(count() == 2, "this scenario takes two ranks");
  return {node, node.address_of(value_of(1 - index_, node.name())), index_ == sender, sender, 1 - sender};
}

void Rank::both_ways(const std::function<void(const Link&)>& test) {
  for (const size_t sender : {0, 1}) {
    test(link(usual_node(), sender));
    barrier();
    require(usual_node().surplus_completions() == 0, "there was a completion too many");
  }
}

void Rank::pass(const Link& link, size_t size) {
  if (link.is_sender) {
    succeed(send(link.node, link.peer, {.size = size}, size));
  } else {
    expect(*this, link.node.receive({.size = size}), size, size);
  }
  barrier();
}

void Rank::retire(Node& node) {
  barrier();
  drop(node);
  barrier();
}

void Rank::drop(Node& node) {
  node.close();
  nodes_.remove_if([&](const Node& other) { return &other == &node; });
}

Bytes bytes_for(uint64_t seed, size_t size) {
  Bytes bytes(size);
  fabtests::fill_pattern({bytes.data(), size}, seed);
  return bytes;
}

Transfer& send(Node& node, fi_addr_t to, const Send& how, uint64_t seed) {
  Transfer& transfer = node.blank(how.size, how.pieces, how.registered);
  transfer.fill(bytes_for(seed, how.size));
  node.post([&] { return node.try_send(to, how, transfer); });
  return transfer;
}

Completion expect(Network& network, Transfer& received, size_t size, uint64_t seed) {
  const Completion completion = network.succeed(received);
  const std::string what = "a message of " + std::to_string(size) + " bytes";
  if (completion.len != size) fabtests::fail(what + " arrived as " + std::to_string(completion.len));
  if (!received.holds(bytes_for(seed, size))) fabtests::fail(what + " has wrong bytes");
  return completion;
}

}  // namespace interop
