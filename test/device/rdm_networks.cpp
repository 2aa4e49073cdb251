// SPDX-License-Identifier: BSD-2-Clause
// Traffic for test/cases/connectx-networks.sh, which sets up the network and looks at what it saw.
#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Networks = RdmTest;
// Too many for a guest, so only connectx-networks.sh runs it.
using HundredsOfPeers = RdmTest;

TEST_F(Networks, ACallerIsKnownByItsAddressAndIsAnsweredOnTheSameConnection) {
  Node& caller = add();
  Node& called = add();
  const fi_addr_t source = called.address_of(caller);
  Transfer& received = called.receive({.from = source});
  EXPECT_EQ(expect_delivered(caller.send(called), received).source, source);
  exchange(called, caller, rendezvous_size);
}

TEST_F(Networks, ConnectingWaitsForAPeerThatComputes) {
  Node& caller = add();
  Node& called = add();
  Transfer& received = called.receive();
  called.paused = true;
  Transfer& sent = caller.send(called);
  const fabtests::Deadline past_the_first_probe{3};
  until("a probe", [&] { return past_the_first_probe.expired(); });
  called.paused = false;
  expect_delivered(sent, received);
}

// On iWARP, that frame comes before the caller has heard that its request was accepted.
TEST_F(Networks, TheSideThatAcceptsCanSpeakWhileTheCallerComputes) {
  Node& caller = add();
  Node& called = add();
  const fabtests::RemoteSlice counter = caller.window(sizeof(uint64_t)).remote();
  called.paused = true;
  Transfer& sent = caller.send(called);
  for (int i = 0; i < 3; ++i) linger();
  std::swap(caller.paused, called.paused);
  for (int i = 0; i < 3; ++i) linger();
  Transfer& operand = called.filled(sizeof(uint64_t));
  called.post([&] {
    return fi_atomic(called.ep(), operand.data(), 1, nullptr, called.address_of(caller), counter.address,
                     counter.key, FI_UINT64, FI_SUM, &operand);
  });
  linger();
  caller.paused = false;
  succeed(operand);
  expect_delivered(sent, called.receive());
}

TEST_F(Networks, LowLatency) {
  exchange(add({.tclass = FI_TC_LOW_LATENCY}), add());
}

TEST_F(Networks, Dscp26) {
  exchange(add({.tclass = fi_tc_dscp_set(26)}), add());
}

// More completions than one queue holds, on a device that cannot resize it.
TEST_F(HundredsOfPeers, AreBusyAtOnce) {
  constexpr size_t writes_each = 24;
  Node& hub = add();
  std::vector<std::pair<fi_addr_t, fabtests::RemoteSlice>> targets;
  Node& first = add();
  const fabtests::RemoteSlice window = first.window(inline_size).remote();
  while (targets.size() < 400) {
    Node& peer = add({.sibling = &first});
    exchange(hub, peer);
    peer.paused = true;
    targets.emplace_back(hub.address_of(peer), window);
  }
  std::vector<Transfer*> writes;
  for (const auto& [peer, to] : targets) {
    for (size_t i = 0; i < writes_each; ++i) {
      Transfer* from = writes.emplace_back(&hub.filled(inline_size));
      ASSERT_EQ(fi_write(hub.ep(), from->data(), inline_size, nullptr, peer, to.address, to.key, from), 0);
    }
  }
  hub.paused = true;
  for (int i = 0; i < 10; ++i) linger();
  hub.paused = false;
  for (Transfer* write : writes) succeed(*write);
}

}  // namespace
}  // namespace rdm_test
