// SPDX-License-Identifier: BSD-2-Clause
#include <unistd.h>

#include <atomic>
#include <future>
#include <random>
#include <thread>

#include "fabtests/common/process.hpp"
#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Connections = RdmTest;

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

// The full receive queue of `a` holds up the last send of `b`, which meanwhile has to reply to one more.
TEST_F(Connections, CloseIsPromptAfterALateReply) {
  Node& a = add();
  const std::array others{&add(), &add(), &add(), &add()};
  for (Node* other : others) flush(*other, a);
  Node& b = *others[3];
  a.paused = b.paused = true;
  for (size_t i = 0; i < 180; ++i) others[i % 3]->send(a);
  linger();
  b.send(a);
  const fabtests::Deadline soon{4};
  std::atomic<bool> is_closed = false;
  const std::jthread closer{[&] {
    b.close();
    is_closed = true;
  }};
  usleep(200'000);
  a.send(b, {.flags = FI_DELIVERY_COMPLETE});
  usleep(200'000);
  a.paused = false;
  until("the close", [&] { return is_closed.load(); });
  EXPECT_FALSE(soon.expired());
}

TEST_F(Connections, CloseWaitsForAReceiverThatComputes) {
  Node& a = add();
  Node& b = add();
  flush(a, b);
  std::vector<Posted> all;
  for (size_t i = 0; i < 200; ++i) all.push_back(post_both(a, b, {.size = 1024}, {.size = 1024}, true));
  auto closed = std::async(std::launch::async, [&] { return a.try_close(); });
  a.paused = true;
  sleep(6);
  for (const auto& [sent, received] : all) expect_received(sent, received);
  EXPECT_EQ(closed.get(), 0);
}

TEST_F(Connections, CloseDrivesAReceiverOfTheSameDomain) {
  Node& a = add({.threading = FI_THREAD_DOMAIN});
  Node& b = add({.threading = FI_THREAD_DOMAIN, .sibling = &a});
  const Posted posted = post_both(a, b, {.size = rendezvous_size}, {.size = rendezvous_size}, true);
  a.close();
  expect_received(posted.sent, posted.received);
}

TEST_F(Connections, CloseReportsASendThatFailsMeanwhile) {
  Node& a = add();
  Node& b = add();
  b.close();
  a.send(b);
  EXPECT_EQ(a.try_close(), -FI_ECONNREFUSED);
}

using ShortCloseTimeout = RdmTest;

TEST_F(ShortCloseTimeout, CloseGivesUpOnAReceiverThatNeverComesAndSaysSo) {
  Node& a = add();
  Node& b = add();
  a.send(b, {.size = rendezvous_size});
  flush(a, b);
  const fabtests::Deadline bound{30};
  EXPECT_EQ(a.try_close(), -FI_ETIMEDOUT);
  EXPECT_FALSE(bound.expired());
  linger();
  // The message is gone or fails, but never delivers bytes that the sender has taken back.
  Transfer& received = b.receive({.size = rendezvous_size});
  linger();
  fi_cancel(&b.ep()->fid, &received);
  EXPECT_NE(next(received).err, 0);
}

// Three endpoints send, make progress and restart in a random order, and are held to a model: every send
// ends, those that succeed arrive, none arrives twice or out of order, and none fails without a restart.
class Churn : public RdmTest {
 protected:
  static constexpr size_t sends_per_round = 12;

  struct Sent {
    size_t from;
    size_t to;
    Transfer* transfer;
  };

  void play_round(bool restarts) {
    std::array<std::vector<Transfer*>, 3> received;
    const auto post_receives = [&](size_t i) {
      for (size_t n = 0; n < sends_per_round; ++n)
        received[i].push_back(&live_[i]->receive({.size = rendezvous_size}));
    };
    for (const size_t i : {0, 1, 2}) post_receives(i);
    // The one that restarts sends nothing before that, so that closing has nothing to wait for.
    const size_t victim = random_() % 3;
    const size_t moment = restarts ? random_() % sends_per_round : SIZE_MAX;
    std::vector<Sent> sent;
    for (size_t n = 0; n < sends_per_round; ++n) {
      if (n == moment) {
        cancel_unused(*live_[victim], received[victim]);
        live_[victim]->close();
        live_[victim] = &add({.port = port_of(live_[victim]->name())});
        post_receives(victim);
      }
      const size_t from = (victim + (restarts && n < moment ? 1 + random_() % 2 : random_())) % 3;
      const size_t to = random_() % 3;
      const Send send{.size = one_of_each.begin()[random_() % 4],
                      .flags = FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE,
                      .data = n};
      sent.push_back({from, to, &live_[from]->send(*live_[to], send)});
      for (unsigned polls = random_() % 4; polls != 0; --polls) {
        usleep(2000);
        live_[random_() % 3]->poll();
      }
    }
    for (const Sent& one : sent) next(*one.transfer);
    linger();
    for (const size_t i : {0, 1, 2}) {
      check(sent, i, received[i], restarts ? victim : SIZE_MAX);
      cancel_unused(*live_[i], received[i]);
    }
  }

 private:
  void cancel_unused(Node& node, const std::vector<Transfer*>& received) {
    for (Transfer* one : received) fi_cancel(&node.ep()->fid, one);
    while (node.poll()) {
    }
  }

  static void check(const std::vector<Sent>& sent, size_t to, const std::vector<Transfer*>& received,
                    size_t victim) {
    std::array<uint64_t, 3> next_at_least{};
    std::array<bool, sends_per_round> arrived{};
    for (const Transfer* one : received) {
      if (one->completions.empty() || one->completions[0].err != 0) continue;
      const uint64_t number = one->completions[0].data;
      EXPECT_GE(number, std::exchange(next_at_least[sent.at(number).from], number + 1));
      EXPECT_TRUE(one->holds(sent[number].transfer->payload()));
      arrived[number] = true;
    }
    for (size_t n = 0; n < sent.size(); ++n) {
      if (sent[n].to != to || to == victim) continue;
      const int error = sent[n].transfer->completions[0].err;
      EXPECT_TRUE(error == 0 ? arrived[n] : sent[n].from == victim)
          << "send " << n << ": " << fi_strerror(error);
    }
  }

  std::mt19937 random_{11};
  std::array<Node*, 3> live_{&add(), &add(), &add()};
};

TEST_F(Churn, ConnectsAndRestartsInAnyOrder) {
  for (int round = 0; round < 8; ++round) {
    SCOPED_TRACE(round);
    play_round(round % 4 != 0);
  }
}

}  // namespace
}  // namespace rdm_test
