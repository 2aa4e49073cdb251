// SPDX-License-Identifier: BSD-2-Clause
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "fabtests/common/process.hpp"
#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Connections = RdmTest;
using Load = RdmPair;

TEST_F(Connections, SendsToOneself) {
  Node& a = add();
  const fi_addr_t self = a.address_of(a);
  for_each_path([&](size_t size, bool expected) {
    const auto [sent, received] = post_both(a, a, {.size = size}, {.size = size, .from = self}, expected);
    EXPECT_EQ(expect_delivered(sent, received).source, self);
  });
  Transfer& window = a.window(eager_size);
  Transfer& fetched = a.blank(eager_size);
  a.post([&] {
    return fi_read(a.ep(), fetched.data(), eager_size, nullptr, self, window.remote().address,
                   window.remote().key, &fetched);
  });
  succeed(fetched);
  EXPECT_TRUE(fetched.holds(window.payload()));
}

TEST_F(Connections, EndpointsThatShareADomainAndAnAv) {
  Node& a = add();
  Node& b = add({.sibling = &a});
  for (const size_t size : one_of_each) {
    exchange(a, b, size);
    exchange(b, a, size);
  }
}

TEST_F(Connections, SimultaneousConnectsKeepEveryQueuedSend) {
  constexpr size_t count = 5;
  std::vector<Node*> nodes(count);
  for (Node*& node : nodes) node = &add();
  std::vector<Posted> all;
  for (Node* from : nodes) {
    for (Node* to : nodes) {
      for (const size_t size : {inline_size, rendezvous_size, eager_size}) {
        all.push_back(
            post_both(*from, *to, {.size = size}, {.size = size, .from = to->address_of(*from)}, true));
      }
    }
  }
  for (const auto& [sent, received] : all) expect_delivered(sent, received);
}

// The second request starts at each stage of the first.
TEST_F(Connections, ConnectsThatAlmostCross) {
  Node& a = add();
  for (int head_start = 1; head_start <= 6; ++head_start) {
    Node& b = add();
    const Posted out = post_both(a, b, {}, {}, true);
    for (int i = 0; i < head_start; ++i) {
      usleep(3000);
      (i == 3 ? b : a).poll();
    }
    const Posted back = post_both(b, a, {}, {}, true);
    expect_delivered(out.sent, out.received);
    expect_delivered(back.sent, back.received);
    b.close();
  }
}

TEST_F(Connections, Ipv6) {
  const Config config{.host = from_environment("FORKVERBS_TEST_ADDRESS6")};
  Node& a = add(config);
  Node& b = add(config);
  EXPECT_EQ(a.info().addr_format, FI_SOCKADDR_IN6);
  const fi_addr_t from_a = b.address_of(a);
  for (const size_t size : one_of_each) EXPECT_EQ(exchange(a, b, size).source, from_a);
  exchange(b, a);
}

TEST_F(Connections, ARestartedPeerKeepsItsAddress) {
  Node& a = add();
  Node* b = &add();
  const std::string port = port_of(b->name());
  const fi_addr_t address = a.address_of(*b);
  exchange(a, *b);
  for (const bool speaks_first : {true, false, true}) {
    b->close();
    b = &add({.port = port});
    ASSERT_EQ(a.address_of(*b), address);
    if (speaks_first) {
      Transfer& received = a.receive({.size = rendezvous_size, .from = address});
      EXPECT_EQ(expect_delivered(b->send(a, {.size = rendezvous_size}), received).source, address);
    } else {
      linger();
    }
    exchange(a, *b, segmented_size);
  }
}

TEST_F(Connections, SendsToAClosedEndpointFailUntilItReturns) {
  Node& a = add();
  Node& b = add();
  b.close();
  std::vector<Transfer*> sent;
  for (const size_t size : one_of_each)
    sent.push_back(&a.send(b, {.size = size, .flags = FI_TRANSMIT_COMPLETE}));
  for (Transfer* one : sent) {
    const Completion completion = next(*one);
    EXPECT_NE(completion.err, 0);
    EXPECT_EQ(completion.flags, FI_MSG | FI_SEND);
  }
  exchange(a, add({.port = port_of(b.name())}));
}

TEST_F(Connections, AKilledPeerFailsItsOwnTransfersOnly) {
  fabtests::Child victim{[](const fabtests::Channel& parent) {
    Network network;
    Node& node = network.add();
    parent.send(node.name());
    network.until("the end", [] { return false; });
  }};
  Node& a = add();
  Node& b = add();
  const fi_addr_t doomed = a.address_of(victim.channel().receive<fabtests::Address>());
  std::array unmatched{&a.send(doomed, {.size = rendezvous_size}),
                       &a.send(doomed, {.flags = FI_MATCH_COMPLETE})};
  succeed(a.send(doomed, {.flags = FI_TRANSMIT_COMPLETE}));
  Transfer& for_another = a.receive();
  victim.kill();
  for (Transfer* one : unmatched) EXPECT_NE(next(*one).err, 0);
  EXPECT_NE(next(a.send(doomed, {.flags = FI_TRANSMIT_COMPLETE})).err, 0);
  expect_delivered(b.send(a), for_another);
}

TEST_F(Connections, WholeMessagesOutliveTheirSender) {
  Node& a = add();
  Node& b = add();
  std::array sent{&a.send(b), &a.send(b, {.size = segmented_size})};
  flush(a, b);
  a.close();
  linger();
  for (Transfer* one : sent) expect_received(*one, b.receive({.size = one->size()}));
}

// The sender never reads its CQ: it has no connection yet when it closes.
TEST_F(Connections, CloseDrainsAcceptedSends) {
  Node& a = add();
  Node& b = add({.progress = FI_PROGRESS_AUTO});
  std::vector<Posted> all;
  for (size_t i = 0; i < 120; ++i) {
    const size_t size = i % 10 == 9 ? one_of_each.begin()[i / 10 % 4] : inline_size;
    all.push_back(
        post_both(a, b, {.size = size, .flags = size == inline_size ? FI_INJECT : 0}, {.size = size}, true));
  }
  a.close();
  for (const auto& [sent, received] : all) expect_received(sent, received);
}

TEST_F(Connections, CloseGivesUpOnAReceiverThatNeverComes) {
  Node& a = add();
  Node& b = add();
  a.send(b, {.size = rendezvous_size});
  flush(a, b);
  const fabtests::Deadline bound{30};
  a.close();
  EXPECT_FALSE(bound.expired());
  linger();
  // The message is gone or fails, but never delivers bytes that the sender has taken back.
  Transfer& received = b.receive({.size = rendezvous_size});
  linger();
  fi_cancel(&b.ep()->fid, &received);
  EXPECT_NE(next(received).err, 0);
}

TEST_F(Load, FarMoreSendsThanCreditsWithNoReceivePosted) {
  std::vector<Transfer*> sent(1500);
  for (size_t i = 0; i < sent.size(); ++i) {
    sent[i] = &a.send(b, {.size = i % 50 == 0 ? one_of_each.begin()[i / 50 % 4] : i % 300, .tag = i % 3});
  }
  flush(a, b);
  for (const size_t tag : {2, 0, 1}) {
    for (size_t i = tag; i < sent.size(); i += 3) {
      expect_delivered(*sent[i], b.receive({.size = sent[i]->size(), .tag = tag}));
    }
  }
}

TEST_F(Load, AStalledReceiverCausesBackPressureAndNoError) {
  flush(a, b);
  b.paused = true;
  std::vector<Transfer*> sent;
  for (int refusals = 0; refusals < 3; a.poll()) {
    ASSERT_LT(sent.size(), 100'000U) << "the queue has no bound";
    Transfer& one = a.filled(8);
    const ssize_t result = a.try_send(a.address_of(b), {}, one);
    ASSERT_TRUE(result == 0 || result == -FI_EAGAIN) << result;
    refusals = result == 0 ? 0 : refusals + 1;
    if (result == 0) sent.push_back(&one);
  }
  EXPECT_GE(sent.size(), a.info().tx_attr->size);
  b.paused = false;
  for (Transfer* one : sent) expect_delivered(*one, b.receive());
}

// Both sides use up their credits while each owes the other acknowledgements.
TEST_F(Load, FloodsInBothDirections) {
  flush(a, b);
  std::vector<Posted> all;
  for (size_t i = 0; i < 500; ++i) {
    const size_t size = i % 50 < 2 ? rendezvous_size : 300;
    all.push_back(post_both(i % 2 == 0 ? a : b, i % 2 == 0 ? b : a,
                            {.size = size, .flags = FI_DELIVERY_COMPLETE}, {.size = size}, true));
  }
  for (const auto& [sent, received] : all) expect_delivered(sent, received);
}

// Any thread may read any completion; each context is a flag that the reader raises.
struct alignas(8) Flag {
  fi_context2 context;
  std::atomic<bool> raised;
};

void stream(const Node& from, const Node& to, fi_addr_t address, uint64_t tag) {
  const auto progress = [&] {
    for (const Node* node : {&from, &to}) {
      fi_cq_tagged_entry entry{};
      const ssize_t count = fi_cq_read(node->cq(), &entry, 1);
      if (count != -FI_EAGAIN) fabtests::check(count, "fi_cq_read");
      if (count == 1) static_cast<Flag*>(entry.op_context)->raised = true;
    }
  };
  const auto until = [&](const std::function<bool()>& condition) {
    for (fabtests::Deadline deadline; !condition(); deadline.pause("a thread's message")) progress();
  };
  for (size_t i = 0; i < 40; ++i) {
    const size_t size = one_of_each.begin()[(i + tag) % 4];
    const Bytes out = fresh_bytes(size);
    Bytes in(size);
    Flag sent{};
    Flag received{};
    until([&] { return fi_tsend(from.ep(), out.data(), size, nullptr, address, tag, &sent) == 0; });
    until(
        [&] { return fi_trecv(to.ep(), in.data(), size, nullptr, FI_ADDR_UNSPEC, tag, 0, &received) == 0; });
    until([&] { return sent.raised && received.raised; });
    EXPECT_TRUE(in == out) << "tag " << tag << ", message " << i;
  }
}

TEST_F(Load, ThreadsShareTwoEndpoints) {
  const fi_addr_t to_a = b.address_of(a);
  const fi_addr_t to_b = a.address_of(b);
  std::vector<std::jthread> threads;
  for (const uint64_t tag : {0, 1}) {
    threads.emplace_back(stream, std::cref(a), std::cref(b), to_b, tag);
    threads.emplace_back(stream, std::cref(b), std::cref(a), to_a, tag + 2);
  }
}

// Run by a case of its own, which drops privileges and sets the limit.
class LowLockedMemory : public RdmTest {
 protected:
  static constexpr size_t size = size_t{64} << 20;

  void SetUp() override {
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_MEMLOCK, &limit), 0);
    ASSERT_EQ(limit.rlim_cur, rlim_t{8} << 20) << "needs ulimit -l 8192";
    ASSERT_NE(geteuid(), 0U) << "needs an unprivileged user";
  }

  void send_large(Node& node, fi_addr_t to, const fabtests::Mapping& pages, uint64_t seed) {
    fabtests::fill_pattern(pages.slice(), seed);
    Transfer& context = node.blank(0);
    node.post([&] { return fi_tsend(node.ep(), pages.data(), size, nullptr, to, seed, &context); });
    succeed(context);
  }
};

TEST_F(LowLockedMemory, ParentAndChildEachSend64MiB) {
  fabtests::set_patience(100);
  fabtests::Child server{[](const fabtests::Channel& client) {
    Network network;
    Node& node = network.add();
    client.send(node.name());
    const fabtests::Mapping pages{size};
    for (const uint64_t seed : {1, 2}) {
      Transfer& context = node.blank(0);
      node.post([&] {
        return fi_trecv(node.ep(), pages.data(), size, nullptr, FI_ADDR_UNSPEC, seed, 0, &context);
      });
      fabtests::require(network.succeed(context).len == size, "the message is short");
      fabtests::check_pattern(pages.slice(), seed, "the message");
    }
    network.until("the senders", [&] { return client.readable(); });
  }};
  Node& a = add();
  const fi_addr_t to = a.address_of(server.channel().receive<fabtests::Address>());
  const fabtests::Mapping pages{size};
  send_large(a, to, pages, 1);
  EXPECT_EQ(fabtests::run_in_child([&] { send_large(a, to, pages, 2); }).describe(), "ok");
  server.channel().notify();
  EXPECT_EQ(server.wait().describe(), "ok");
}

}  // namespace
}  // namespace rdm_test
