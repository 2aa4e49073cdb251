// SPDX-License-Identifier: BSD-2-Clause
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "fabtests/common/process.hpp"
#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Load = RdmPair;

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

using ManyPeers = RdmTest;

// On a device with small completion queues, the hub needs several.
TEST_F(ManyPeers, TalkToAHubThatPollsOrSleeps) {
  Node& hub = add({.wait = FI_WAIT_FD});
  std::vector<Node*> peers(10);
  for (Node*& peer : peers) exchange(*(peer = &add()), hub);
  for (Node* peer : peers) {
    exchange(hub, *peer, rendezvous_size);
    Transfer& received = hub.receive();
    hub.paused = true;
    std::jthread sender{[&] { succeed(peer->send(hub)); }};
    fi_cq_tagged_entry entry{};
    ASSERT_EQ(fi_cq_sread(hub.cq(), &entry, 1, nullptr, 10'000), 1);
    EXPECT_EQ(entry.op_context, &received);
    sender.join();
    hub.paused = false;
  }
  peers.back()->close();
  exchange(*peers.front(), hub);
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

// Run with FI_FORKVERBS_UNEXPECTED_LIMIT at 64 KiB.
using SmallUnexpectedLimit = RdmPair;

TEST_F(SmallUnexpectedLimit, OnePeersFloodHoldsUpNoOther) {
  ASSERT_EQ(from_environment("FI_FORKVERBS_UNEXPECTED_LIMIT"), "65536");
  for (int i = 0; i < 100; ++i) a.send(b, {.size = eager_size, .tag = 1});
  flush(a, b);
  Node& other = add();
  exchange(other, b);
  for (const size_t size : {size_t{5}, size_t{150}}) {
    Transfer& received = b.receive({.size = size, .tag = 2});
    Transfer& sent = other.filled(size);
    other.post([&] { return fi_tinject(other.ep(), sent.data(), size, other.address_of(b), 2); });
    other.paused = true;
    expect_received(sent, received);
    other.paused = false;
  }
}

TEST_F(SmallUnexpectedLimit, MoreSendsThanTheQueueHoldsCanBeReceivedLastFirst) {
  ASSERT_EQ(from_environment("FI_FORKVERBS_UNEXPECTED_LIMIT"), "65536");
  std::vector<Transfer*> sent(a.info().tx_attr->size + 300);
  for (size_t i = 0; i < sent.size(); ++i) sent[i] = &a.send(b, {.size = 500, .tag = i});
  for (size_t i = sent.size(); i-- > 0;) expect_delivered(*sent[i], b.receive({.size = 500, .tag = i}));
}

TEST_F(SmallUnexpectedLimit, RemoteCqDataThatNobodyReadsHoldsItsSenderBack) {
  ASSERT_EQ(from_environment("FI_FORKVERBS_UNEXPECTED_LIMIT"), "65536");
  constexpr size_t writes = 1500;
  Node& target = add({.progress = FI_PROGRESS_AUTO});
  const fabtests::RemoteSlice window = target.window(8).remote();
  exchange(a, target);
  target.paused = true;
  const auto write = [&](uint64_t data) {
    return fi_inject_writedata(a.ep(), &data, sizeof data, data, a.address_of(target), window.address,
                               window.key);
  };
  size_t written = 0;
  for (fabtests::Deadline quiet(2); written < writes && !quiet.expired(); sched_yield()) {
    if (write(written) != 0) continue;
    ++written;
    quiet = fabtests::Deadline(2);
  }
  EXPECT_LT(written, writes);
  target.paused = false;
  for (size_t i = 0; i < written; ++i) ASSERT_EQ(next_event(target).data, i);
}

TEST_F(SmallUnexpectedLimit, SendersKeepTheRestAndNothingStalls) {
  ASSERT_EQ(from_environment("FI_FORKVERBS_UNEXPECTED_LIMIT"), "65536");
  for (int round = 0; round < 2; ++round) {
    std::vector<Transfer*> sent(300);
    for (size_t i = 0; i < sent.size(); ++i) {
      const size_t size = i % 20 == 19 ? one_of_each.begin()[i / 20 % 4] : eager_size * (i % 2);
      sent[i] = &a.send(b, {.size = size, .tag = i % 7, .flags = size <= inline_size ? FI_INJECT : 0});
    }
    // A later tag still gets through.
    flush(a, b);
    const auto has_left = [](const Transfer* one) { return !one->completions.empty(); };
    EXPECT_TRUE(has_left(sent[20])) << "the hold of the round before has not ended";
    const auto has_left_unheld = [&](const Transfer* one) { return one->size() > 24 && has_left(one); };
    EXPECT_EQ(std::count_if(sent.begin() + 150, sent.end(), has_left_unheld), 0);
    for (size_t tag = 7; tag-- > 0;) {
      for (size_t i = tag; i < sent.size(); i += 7)
        expect_delivered(*sent[i], b.receive({.size = sent[i]->size(), .tag = tag}));
    }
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

TEST_F(LowLockedMemory, ALongMessageArrivesWhenNothingMoreCanBePinned) {
  Node& from = add();
  Node& to = add();
  exchange(from, to);
  Transfer& sent = from.send(to, {.size = 4 * rendezvous_size});
  flush(from, to);
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  const fabtests::Mapping memory(limit.rlim_cur);
  std::vector<fabtests::Fid<fid_mr>> regions;
  for (size_t used = 0, piece = memory.size() / 8; piece >= static_cast<size_t>(getpagesize());) {
    fid_mr* region = nullptr;
    if (fi_mr_reg(to.domain().get(), memory.data() + used, piece, FI_REMOTE_READ, 0, 0, 0, &region,
                  nullptr) != 0) {
      piece /= 2;
    } else {
      regions.emplace_back(region);
      used += piece;
    }
  }
  expect_delivered(sent, to.receive({.size = sent.size()}));
}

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
