// SPDX-License-Identifier: BSD-2-Clause
#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Waiting = RdmTest;

constexpr int long_enough = 20'000;

int wait_fd(fid* object) {
  int fd = -1;
  fabtests::check(fi_control(object, FI_GETWAIT, &fd), "FI_GETWAIT");
  return fd;
}

bool readable(int fd, int timeout_ms = 0) {
  pollfd one{fd, POLLIN, 0};
  return poll(&one, 1, timeout_ms) == 1;
}

int try_wait(const Node& node, fid* object) {
  return fi_trywait(node.domain().fabric(), &object, 1);
}

// Until that many threads of this process are inside poll().
void await_sleepers(size_t count) {
  const auto sleeps = [](const std::filesystem::directory_entry& thread) {
    std::string place;
    std::ifstream{thread.path() / "wchan"} >> place;
    return place.find("poll") != std::string::npos;
  };
  const auto sleepers = [&] {
    return std::ranges::count_if(std::filesystem::directory_iterator{"/proc/self/task"}, sleeps);
  };
  for (fabtests::Deadline deadline; static_cast<size_t>(sleepers()) < count;)
    deadline.pause("threads to sleep");
}

// Drives a node as an event loop does: it is polled only when its descriptor, or fi_trywait, says so.
class Sleeper {
 public:
  explicit Sleeper(Node& node) : node_(node), fd_(wait_fd(&node.cq()->fid)) { node.paused = true; }

  // True if it is asleep afterwards.
  bool turn() {
    if (asleep_ && !readable(fd_)) return true;
    while (node_.poll()) {
    }
    asleep_ = try_wait(node_, &node_.cq()->fid) == 0;
    return false;
  }
  void wake() { asleep_ = false; }

 private:
  Node& node_;
  int fd_;
  bool asleep_ = false;
};

TEST_F(Waiting, TheDescriptorWakesForConnectionsAndProtocolWork) {
  Node& a = add({.wait = FI_WAIT_FD});
  Node& b = add({.wait = FI_WAIT_FD});
  std::array sleepers{Sleeper{a}, Sleeper{b}};
  const auto turn = [&] { return std::ranges::count_if(sleepers, &Sleeper::turn) == 2; };
  for (const size_t size : {rendezvous_size, inline_size, eager_size, segmented_size}) {
    std::vector<Transfer*> received(size == eager_size ? 200 : 1);
    for (Transfer*& one : received) one = &b.receive({.size = size});
    sleepers[1].wake();
    until("both to sleep", turn);
    std::vector<Transfer*> sent(received.size());
    for (Transfer*& one : sent) one = &a.send(b, {.size = size, .flags = FI_DELIVERY_COMPLETE});
    sleepers[0].wake();
    until("all to arrive", [&] { return turn() && !sent.back()->completions.empty(); });
    for (size_t i = 0; i < sent.size(); ++i) expect_delivered(*sent[i], *received[i]);
  }
}

TEST_F(Waiting, TheDescriptorWakesToServeAnAtomic) {
  Node& a = add();
  Node& b = add({.wait = FI_WAIT_FD});
  Sleeper sleeper{b};
  Transfer& window = b.window(8);
  Transfer& result = a.blank(8);
  until("sleep", [&] { return sleeper.turn(); });
  a.post([&] {
    sleeper.turn();
    return fi_fetch_atomic(a.ep(), nullptr, 1, nullptr, result.data(), nullptr, a.address_of(b),
                           window.remote().address, window.remote().key, FI_UINT64, FI_ATOMIC_READ, &result);
  });
  until("the result", [&] { return sleeper.turn() && !result.completions.empty(); });
  EXPECT_TRUE(result.holds(window.payload()));
}

TEST_F(Waiting, TrywaitRefusesWhileEntriesWaitAndThenTheDescriptorIsQuiet) {
  Node& a = add();
  Node& b = add({.wait = FI_WAIT_FD});
  fi_wait_obj kind = FI_WAIT_NONE;
  ASSERT_EQ(fi_control(&b.cq()->fid, FI_GETWAITOBJ, &kind), 0);
  EXPECT_EQ(kind, FI_WAIT_FD);
  Transfer& sent = a.send(b);
  flush(a, b);
  Transfer& received = b.receive();
  EXPECT_EQ(try_wait(b, &b.cq()->fid), -FI_EAGAIN);
  expect_delivered(sent, received);
  const int fd = wait_fd(&b.cq()->fid);
  until("a quiet descriptor", [&] { return try_wait(b, &b.cq()->fid) == 0 && !readable(fd, 50); });
}

TEST_F(Waiting, ACompletionMadeByAnotherCallWakesTheDescriptor) {
  Node& a = add({.wait = FI_WAIT_FD});
  Transfer& received = a.receive();
  until("leave to sleep", [&] { return try_wait(a, &a.cq()->fid) == 0; });
  ASSERT_EQ(fi_cancel(&a.ep()->fid, &received), 0);
  EXPECT_TRUE(readable(wait_fd(&a.cq()->fid)));
}

TEST_F(Waiting, ABlockingReadTimesOut) {
  Node& a = add({.wait = FI_WAIT_UNSPEC});
  fi_cq_tagged_entry entry{};
  const fabtests::Deadline almost{0.045};
  EXPECT_EQ(fi_cq_sread(a.cq(), &entry, 1, nullptr, 50), -FI_EAGAIN);
  EXPECT_TRUE(almost.expired());
  EXPECT_EQ(fi_cq_sread(a.cq(), &entry, 1, nullptr, 0), -FI_EAGAIN);
}

TEST_F(Waiting, ABlockingReadAcceptsAndReceives) {
  Node& a = add();
  for (const fi_wait_obj kind : {FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD}) {
    Node& b = add({.wait = kind});
    b.paused = true;
    const fi_addr_t from_a = b.address_of(a);
    Transfer& received = b.receive({.size = rendezvous_size});
    fi_cq_tagged_entry entry{};
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    std::jthread reader{
        [&] { EXPECT_EQ(fi_cq_sreadfrom(b.cq(), &entry, 1, &source, nullptr, long_enough), 1); }};
    Transfer& sent = a.send(b, {.size = rendezvous_size});
    succeed(sent);
    reader.join();
    EXPECT_EQ(std::tuple(entry.op_context, source), std::tuple(&received, from_a));
    EXPECT_TRUE(received.holds(sent.payload()));
  }
}

TEST_F(Waiting, SignalEndsABlockingRead) {
  Node& a = add({.wait = FI_WAIT_UNSPEC});
  for (const bool early : {false, true}) {
    if (early) fi_cq_signal(a.cq());
    const fabtests::Deadline timeout{long_enough / 1000.0};
    const std::jthread signaller{[&] {
      usleep(50'000);
      if (!early) fi_cq_signal(a.cq());
    }};
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(a.cq(), &entry, 1, nullptr, long_enough), -FI_EAGAIN);
    EXPECT_FALSE(timeout.expired());
  }
}

TEST_F(Waiting, SignalEndsEveryBlockingRead) {
  Node& a = add({.wait = FI_WAIT_UNSPEC});
  const fabtests::Deadline timeout{5};
  const auto read = [&] {
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(a.cq(), &entry, 1, nullptr, 5000), -FI_EAGAIN);
  };
  {
    const std::array readers{std::jthread{read}, std::jthread{read}, std::jthread{read}};
    await_sleepers(3);
    fi_cq_signal(a.cq());
  }
  EXPECT_FALSE(timeout.expired());
}

TEST_F(Waiting, ASignalHandlerEndsABlockingRead) {
  Node& a = add({.wait = FI_WAIT_UNSPEC});
  const auto previous = std::signal(SIGUSR1, [](int) {});
  const fabtests::Deadline timeout{5};
  std::jthread reader{[&] {
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(a.cq(), &entry, 1, nullptr, 5000), -FI_EAGAIN);
  }};
  await_sleepers(1);
  pthread_kill(reader.native_handle(), SIGUSR1);
  reader.join();
  std::signal(SIGUSR1, previous);
  EXPECT_FALSE(timeout.expired());
}

// Those who wake in vain go back to sleep, and must not take the others' wake-up with them.
TEST_F(Waiting, EachThreadOnACounterWakesAtItsThreshold) {
  fid_cntr* counter = add().add_counter(0);
  constexpr size_t count = 6;
  const fabtests::Deadline timeout{5};
  std::vector<std::jthread> waiters;
  for (size_t i = 1; i <= count; ++i)
    waiters.emplace_back([=] { EXPECT_EQ(fi_cntr_wait(counter, i, 5000), 0); });
  for (size_t i = 0; i < count; ++i) {
    await_sleepers(count - i);
    fi_cntr_add(counter, 1);
    waiters[i].join();
  }
  EXPECT_FALSE(timeout.expired());
}

// The sleeper holds no lock, and learns of work that was started while it slept.
TEST_F(Waiting, ASendFromAnotherThreadCompletesForASleeper) {
  Node& a = add({.wait = FI_WAIT_UNSPEC});
  Node& b = add();
  a.paused = true;
  for (const size_t size : one_of_each) {
    fi_cq_tagged_entry entry{};
    std::jthread reader{[&] { EXPECT_EQ(fi_cq_sread(a.cq(), &entry, 1, nullptr, long_enough), 1); }};
    linger();
    Transfer& sent = a.send(b, {.size = size});
    expect_received(sent, b.receive({.size = size}));
    reader.join();
    EXPECT_EQ(entry.op_context, &sent);
  }
}

TEST_F(Waiting, AWaitSetWakesForItsQueuesAndCounters) {
  Node& a = add({.progress = FI_PROGRESS_AUTO});
  Node& b = add({.bind_cq = false});
  fid_wait* set = b.add_wait_set();
  fid_cq* cq = b.add_cq(FI_TRANSMIT | FI_RECV,
                        {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_SET, .wait_set = set});
  fid_cntr* counter = b.add_counter(0, {.wait_obj = FI_WAIT_SET, .wait_set = set});
  b.enable();
  EXPECT_EQ(fi_wait(set, 20), -FI_ETIMEDOUT);
  EXPECT_EQ(fi_close(&set->fid), -FI_EBUSY);

  Transfer& received = b.receive({.size = rendezvous_size});
  Transfer& sent = a.send(b, {.size = rendezvous_size});
  fi_cq_entry entry{};
  do {
    ASSERT_EQ(fi_wait(set, long_enough), 0);
  } while (fi_cq_read(cq, &entry, 1) == -FI_EAGAIN);
  EXPECT_TRUE(received.holds(sent.payload()));

  const int fd = wait_fd(&set->fid);
  until("a quiet set", [&] { return try_wait(b, &set->fid) == 0 && !readable(fd, 20); });
  fi_cntr_add(counter, 1);
  EXPECT_TRUE(readable(fd));
}

TEST_F(Waiting, APollSetMakesProgressAndNamesWhatIsReady) {
  Node& a = add();
  Node& b = add({.bind_cq = false});
  fid_cq* cq = b.add_cq(FI_TRANSMIT | FI_RECV, {.format = FI_CQ_FORMAT_CONTEXT});
  fid_cntr* counter = b.add_counter(FI_RECV);
  b.enable();
  fi_poll_attr attr{};
  fid_poll* opened = nullptr;
  ASSERT_EQ(fi_poll_open(b.domain().get(), &attr, &opened), 0);
  const fabtests::Fid<fid_poll> set{opened};
  for (fid* member : {&cq->fid, &counter->fid}) ASSERT_EQ(fi_poll_add(opened, member, 0), 0);
  std::array<void*, 4> ready{};
  const auto count_ready = [&] { return fi_poll(opened, ready.data(), ready.size()); };
  // The message must be there before a poll, or it could come between the looks at the two members.
  const Transfer& unexpected = a.send(b, {.tag = 1, .flags = FI_DELIVERY_COMPLETE});
  until("the connection", [&] { return count_ready() == 0 && !unexpected.completions.empty(); });

  b.receive();
  succeed(a.send(b));
  int count = 0;
  until("the poll set", [&] { return (count = count_ready()) != 0; });
  EXPECT_EQ(std::tuple(count, ready[0], ready[1]), std::tuple(2, &b, &b));
  // The queue is ready until it is read; the counter only once for each change.
  EXPECT_EQ(count_ready(), 1);
  for (fid* member : {&cq->fid, &counter->fid}) EXPECT_EQ(fi_poll_del(opened, member, 0), 0);
  EXPECT_EQ(count_ready(), 0);
}

TEST_F(Waiting, AutomaticProgressNeedsNoCalls) {
  Node& a = add({.progress = FI_PROGRESS_AUTO});
  Node& b = add({.progress = FI_PROGRESS_AUTO, .threading = FI_THREAD_DOMAIN});
  ASSERT_EQ(b.info().domain_attr->data_progress, FI_PROGRESS_AUTO);
  for (const size_t size : one_of_each) {
    b.paused = true;
    Transfer& received = b.receive({.size = size});
    Transfer& sent = a.send(b, {.size = size, .flags = FI_DELIVERY_COMPLETE});
    succeed(sent);
    b.paused = false;
    expect_received(sent, received);
  }
  Node& c = add();
  a.paused = true;
  std::vector<Transfer*> queued(150);
  for (Transfer*& one : queued) one = &a.send(c, {.size = eager_size});
  for (Transfer* one : queued) expect_received(*one, c.receive({.size = eager_size}));
}

}  // namespace
}  // namespace rdm_test
