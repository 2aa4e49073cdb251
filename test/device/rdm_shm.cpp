// SPDX-License-Identifier: BSD-2-Clause
// Which path a message takes, and what is special to the one through shared memory.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "test/device/rdm_shm_fixture.hpp"

namespace rdm_test {
namespace {

using fabtests::check;
using fabtests::check_errno;
using fabtests::Deadline;
using fabtests::require;
using Side = Peer::Side;

class SharedMemory : public LocalTest {
 protected:
  // Sends each kind of message to the parent, and takes each from it.
  static void talk_to_parent(const Side& side) {
    for (const size_t size : one_of_each) {
      side.network.succeed(send_numbered(side.node, side.parent, size, size));
      receive_numbered(side.network, side.node, size, size + 1);
    }
    side.serve();
  }
  // Returns how many connections share memory meanwhile.
  size_t talk_to(Peer& peer) {
    for (const size_t size : one_of_each) {
      receive_numbered(*this, a, size, size);
      succeed(send_numbered(a, peer.address, size, size + 1));
    }
    const size_t rings = mapped_rings().size();
    peer.child.channel().notify();
    join(peer);
    return rings;
  }

  static pollfd prepare_to_sleep(Node& node) {
    pollfd watched{.events = POLLIN};
    check(fi_control(&node.cq()->fid, FI_GETWAIT, &watched.fd), "FI_GETWAIT");
    // Until the ticks that follow a new connection have stopped.
    fid* queue = &node.cq()->fid;
    for (Deadline deadline;
         fi_trywait(node.domain().fabric(), &queue, 1) != 0 || ::poll(&watched, 1, 400) != 0;) {
      require(!deadline.expired(), "the descriptor never fell quiet");
      node.poll();
    }
    return watched;
  }

  // A tick would wake the sender too, so the receiver reads just after one.
  static void expect_reading_to_wake(Node& sender, Node& receiver) {
    pollfd watched{.events = POLLIN};
    check(fi_control(&sender.cq()->fid, FI_GETWAIT, &watched.fd), "FI_GETWAIT");
    fid* queue = &sender.cq()->fid;
    for (int wakes = 0; wakes < 4; ++wakes) {
      while (fi_trywait(sender.domain().fabric(), &queue, 1) != 0) sender.poll();
      ASSERT_EQ(::poll(&watched, 1, 10'000), 1);
    }
    ASSERT_EQ(fi_trywait(sender.domain().fabric(), &queue, 1), 0);
    for (int polls = 0; polls < 100; ++polls) receiver.poll();
    EXPECT_EQ(::poll(&watched, 1, 0), 1);
  }
};

// These need a NIC as well.
using BothPaths = SharedMemory;
using NicAlone = RdmPair;

// Run with FI_FORKVERBS_SHM=0.
TEST_F(NicAlone, NoMemoryIsShared) {
  exchange(a, b);
  EXPECT_EQ(mapped_rings().size() + mapped_doorbells().size(), 0U);
}

TEST_F(SharedMemory, AConnectionHasItsRingsUntilItEnds) {
  Peer peer{a, talk_to_parent};
  EXPECT_EQ(talk_to(peer), 1U);
  until("the rings to go", [] { return mapped_rings().empty(); });
  a.close();
  EXPECT_TRUE(mapped_doorbells().empty());
}

TEST_F(SharedMemory, AChildHasNoRingOfItsParentsAndTalksToItThroughNewOnes) {
  Node& b = add();
  exchange(a, b);
  a.paused = true;
  Transfer& unread = b.send(a, {.tag = 1});
  succeed(unread);
  fabtests::Child child{[&](const fabtests::Channel& parent) {
    require(mapped_rings().empty() && mapped_doorbells().empty(), "it inherited shared memory");
    a.paused = false;
    const Transfer& stolen = a.receive({.tag = 1});
    linger();
    require(stolen.completions.empty(), "it read its parent's ring");
    parent.notify();
    succeed(send_numbered(b, b.address_of(a), rendezvous_size, 2));
    require(mapped_rings().size() == 1, "it does not share memory with its parent");
  }};
  child.channel().await();
  a.paused = false;
  receive_numbered(*this, a, rendezvous_size, 2);
  until("the child to end", [&] { return child.finished(); });
  child.join();
  expect_received(unread, a.receive({.tag = 1}));
}

TEST_F(SharedMemory, LongMessagesArriveWhereReadingAnotherProcessIsForbidden) {
  Peer peer{a, talk_to_parent, [] {
              std::array<sock_filter, 4> rules{
                  {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                   BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 0, 1),
                   BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)}};
              const sock_fprog filter{rules.size(), rules.data()};
              check_errno(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
              check_errno(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
            }};
  EXPECT_EQ(talk_to(peer), 1U);
}

TEST_F(SharedMemory, ALongMessageIsReceivedWhileItsSenderComputes) {
  Node& b = add();
  Transfer& sent = a.send(b, {.size = rendezvous_size, .tag = 1, .pieces = 3});
  flush(a, b);
  a.paused = true;
  expect_received(sent, b.receive({.size = rendezvous_size, .tag = 1, .pieces = 4}));
  a.paused = false;
  succeed(sent);
}

TEST_F(SharedMemory, ALongMessageThatCannotBeReadIsAnError) {
  Node& b = add();
  exchange(a, b);
  const fabtests::Mapping pages{size_t{1} << 20};
  Transfer& sent = a.blank(0);
  // Nothing is ever mapped this low.
  EXPECT_EQ(fi_send(a.ep(), reinterpret_cast<void*>(4096), pages.size(), nullptr, a.address_of(b), &sent),
            -FI_EFAULT);
  ASSERT_EQ(mprotect(pages.data() + pages.size() / 2, getpagesize(), PROT_NONE), 0);
  Transfer& received = b.receive({.size = pages.size()});
  ASSERT_EQ(fi_send(a.ep(), pages.data(), pages.size(), nullptr, a.address_of(b), &sent), 0);
  EXPECT_EQ(next(sent).err, FI_EFAULT);
  EXPECT_NE(next(received).err, 0);
  exchange(a, b);
}

// An idle ring is not polled, and rings shrink as peers come.
TEST_F(SharedMemory, EachOfManyPeersIsHeardWhetherBusyOrIdle) {
  constexpr size_t count = 70;
  std::vector<Node*> peers;
  std::vector<Transfer*> unread;
  while (peers.size() < count) {
    Node& peer = *peers.emplace_back(&add({.caps = FI_TAGGED | FI_MSG}));
    exchange(a, peer, segmented_size);
    peer.paused = true;
    unread.push_back(&a.send(peer, {.size = segmented_size, .tag = 1}));
  }
  for (size_t i = 0; i < count; ++i) {
    peers[i]->paused = false;
    expect_delivered(*unread[i], peers[i]->receive({.size = segmented_size, .tag = 1}));
    exchange(*peers[i], a, eager_size);
    peers[i]->paused = true;
  }
}

TEST_F(SharedMemory, ASleeperWakesForAPeerThatItHadBeenPolling) {
  Node& sleeper = add({.wait = FI_WAIT_FD});
  for (const Deadline busy{0.1}; !busy.expired();) exchange(a, sleeper);
  Transfer& received = sleeper.receive();
  pollfd watched = prepare_to_sleep(sleeper);
  Transfer& sent = a.send(sleeper);
  EXPECT_EQ(::poll(&watched, 1, 10'000), 1);
  expect_delivered(sent, received);
}

TEST_F(SharedMemory, AThreadThatPollsDoesNotTakeTheWakeUpOfOneThatSleeps) {
  Node& sleeper = add({.wait = FI_WAIT_FD});
  exchange(a, sleeper);
  pollfd watched = prepare_to_sleep(sleeper);
  // It completes nothing, but leaves the peer thinking that we are awake.
  succeed(a.send(sleeper, {.tag = 1}));
  linger();
  Transfer& received = sleeper.receive();
  Transfer& sent = a.send(sleeper);
  EXPECT_EQ(::poll(&watched, 1, 10'000), 1);
  expect_delivered(sent, received);
}

TEST_F(SharedMemory, ASenderThatSleepsOnAFullRingWakesWhenThereIsRoom) {
  constexpr size_t size = 8000;
  Node& sender = add({.wait = FI_WAIT_FD});
  exchange(sender, a);
  a.paused = true;
  // More than a ring holds, and too few for the receiver to return credits.
  std::vector<Transfer*> sent(40);
  for (Transfer*& one : sent) one = &sender.send(a, {.size = size});
  linger();
  ASSERT_TRUE(sent.back()->completions.empty());
  expect_reading_to_wake(sender, a);
  a.paused = false;
  for (Transfer* one : sent) expect_delivered(*one, a.receive({.size = size}));
}

TEST_F(SharedMemory, ASenderThatSleptWhileItConnectedWakesWhenThereIsRoom) {
  // With this many peers, a ring holds less than the message.
  const Config plain{.caps = FI_TAGGED | FI_MSG, .wait = FI_WAIT_FD};
  Node& sender = add(plain);
  Node& receiver = add(plain);
  for (int i = 0; i < 65; ++i) exchange(sender, add({.caps = plain.caps, .sibling = &a}));
  for (Node& node : nodes_) node.paused = &node != &receiver;
  Transfer& sent = sender.send(receiver, {.size = size_t{64} << 10});
  fid* queue = &sender.cq()->fid;
  ASSERT_EQ(fi_trywait(sender.domain().fabric(), &queue, 1), 0);
  linger();
  expect_reading_to_wake(sender, receiver);
  sender.paused = false;
  expect_delivered(sent, receiver.receive({.size = sent.size()}));
}

TEST_F(SharedMemory, AnInjectedWriteWithDataNeedsNothingMoreOfItsSender) {
  Node& target = add();
  flush(a, target);
  Transfer& window = target.window(8192);
  Transfer& source = a.filled(window.size());
  const auto [address, key] = window.remote();
  check(fi_inject_writedata(a.ep(), source.data(), source.size(), 7, a.address_of(target), address, key),
        "fi_inject_writedata");
  a.paused = true;
  EXPECT_EQ(next_event(target).data, 7U);
  EXPECT_TRUE(window.holds(source.payload()));
}

TEST_F(BothPaths, RmaCompletesAtATargetThatIsStopped) {
  Peer peer{a, [](const Side& side) {
              side.network.succeed(send_numbered(side.node, side.parent, 8, 1));
              // Its region comes after the connection.
              Transfer& window = side.node.window(rendezvous_size);
              side.channel.send(window.remote());
              raise(SIGSTOP);
              receive_numbered(side.network, side.node, 8, 3);
              require(window.holds(numbered_bytes(window.size(), 2)), "the write is not in place");
            }};
  receive_numbered(*this, a, 8, 1);
  const auto window = hear<fabtests::RemoteSlice>(peer);
  ASSERT_EQ(mapped_rings().size(), 1U);
  Transfer& written = a.blank(rendezvous_size);
  Transfer& read = a.blank(rendezvous_size);
  written.fill(numbered_bytes(written.size(), 2));
  a.post([&] {
    return fi_write(a.ep(), written.data(), written.size(), nullptr, peer.address, window.address, window.key,
                    &written);
  });
  a.post([&] {
    return fi_read(a.ep(), read.data(), read.size(), nullptr, peer.address, window.address, window.key,
                   &read);
  });
  for (Transfer* one : {&written, &read, &send_numbered(a, peer.address, 8, 3)}) succeed(*one);
  EXPECT_TRUE(read.holds(written.payload()));
  until("the child to end", [&] { return kill(peer.child.pid(), SIGCONT), peer.child.finished(); });
  peer.child.join();
}

// Takes the lower three quarters of the descriptors that the process may have.
void make_descriptors_scarce() {
  const rlimit limit{256, 256};
  check_errno(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
  while (check_errno(dup(STDERR_FILENO), "dup") < 192) continue;
}

TEST_F(BothPaths, APeerThatIsShortOfDescriptorsUsesTheNicWhoeverCalls) {
  Peer caller{a, talk_to_parent, make_descriptors_scarce};
  EXPECT_EQ(talk_to(caller), 0U);
  Peer called{a,
              [](const Side& side) {
                receive_numbered(side.network, side.node, 8, 0);
                talk_to_parent(side);
              },
              make_descriptors_scarce};
  succeed(send_numbered(a, called.address, 8, 0));
  EXPECT_EQ(talk_to(called), 0U);
}

TEST_F(BothPaths, AtomicsFromLocalAndRemoteCallersDoNotCollide) {
  constexpr uint64_t each = 100;
  Transfer& counter = a.window(sizeof(uint64_t));
  counter.fill(Bytes(counter.size()));
  const fabtests::RemoteSlice target = counter.remote();
  const auto count = [&](const Side& side) {
    const uint64_t one = 1;
    uint64_t sum = 0;
    for (uint64_t i = 0, seen = 0; i < each; ++i, sum += seen) {
      Transfer& context = side.node.blank(0);
      side.node.post([&] {
        return fi_fetch_atomic(side.node.ep(), &one, 1, nullptr, &seen, nullptr, side.parent, target.address,
                               target.key, FI_UINT64, FI_SUM, &context);
      });
      side.network.succeed(context);
    }
    side.channel.send(sum);
    side.serve();
  };
  Peer local{a, count};
  Peer remote{a, count, make_descriptors_scarce};
  // Every value from zero up was seen once.
  EXPECT_EQ(hear<uint64_t>(local) + hear<uint64_t>(remote), each * (2 * each - 1));
  EXPECT_EQ(mapped_rings().size(), 1U);
}

}  // namespace
}  // namespace rdm_test
