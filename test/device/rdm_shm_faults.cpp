// SPDX-License-Identifier: BSD-2-Clause
// Local peers that die, change into something else, scribble on shared memory, or are another user's.
#include <linux/sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#include "test/device/rdm_shm_fixture.hpp"

namespace rdm_test {
namespace {

using fabtests::check;
using fabtests::check_errno;
using fabtests::Deadline;
using fabtests::require;
using Side = Peer::Side;

class SharedMemoryFaults : public LocalTest {
 protected:
  // A send that can end only when its connection does.
  Transfer& tripwire(const Peer& peer) {
    Transfer& sent = a.send(peer.address, {.tag = UINT64_MAX, .flags = FI_MATCH_COMPLETE});
    succeed(a.send(peer.address, {.tag = UINT64_MAX}));
    return sent;
  }
  void expect_error_within_a_second(Transfer& transfer) {
    const Deadline second{1};
    EXPECT_NE(next(transfer).err, 0);
    EXPECT_FALSE(second.expired());
  }

  std::mt19937 random{1};
};

TEST_F(SharedMemoryFaults, APeerKilledInMidStreamLeavesOnlyWholeMessagesAndBlocksNobody) {
  const auto size_of = [](uint64_t number) { return one_of_each.begin()[number % 4]; };
  Node& bystander = add();
  for (int round = 0; round < 12; ++round) {
    Peer peer{a, [&](const Side& side) {
                side.serve();
                for (uint64_t number = 0;; ++number)
                  side.network.succeed(send_numbered(side.node, side.parent, size_of(number), number));
              }};
    Transfer& watched = tripwire(peer);
    peer.child.channel().notify();
    const std::jthread killer{[pid = peer.child.pid(), delay = random() % 20'000] {
      usleep(delay);
      kill(pid, SIGKILL);
    }};
    for (uint64_t number = 0;; ++number) {
      Transfer& received =
          a.receive({.size = rendezvous_size, .tag = 0, .ignore = UINT64_MAX, .from = peer.address});
      until("a message or the end",
            [&] { return received.completions.size() + watched.completions.size() != 0; });
      if (received.completions.empty()) fi_cancel(&a.ep()->fid, &received);
      const Completion completion = next(received);
      if (completion.err != 0) break;
      ASSERT_EQ(completion.tag, number);
      ASSERT_TRUE(received.holds(numbered_bytes(size_of(number), number)));
    }
    expect_error_within_a_second(watched);
    exchange(bystander, a);
  }
}

// With a NIC, it is the NIC's transport that decides when to look.
using SharedMemoryAlone = SharedMemoryFaults;

TEST_F(SharedMemoryAlone, AProgramThatPollsSeldomHearsOfADeathWithinAFewPolls) {
  // Each round stops polling often at another count.
  for (int round = 0; round < 8; ++round) {
    Peer peer{a, [](const Side& side) { side.serve(); }};
    Transfer& watched = tripwire(peer);
    for (int i = 0; i < 100 + round; ++i) a.poll();
    peer.child.kill();
    for (int i = 0; i < 5; ++i) {
      usleep(11'000);
      a.poll();
    }
    ASSERT_EQ(watched.completions.size(), 1U);
  }
}

TEST_F(SharedMemoryFaults, ASendToAPeerThatHasDiedUnnoticedFails) {
  Peer peer{a, [](const Side& side) { side.serve(); }};
  succeed(a.send(peer.address));
  peer.child.kill();
  EXPECT_NE(next(a.send(peer.address, {.flags = FI_TRANSMIT_COMPLETE})).err, 0);
}

TEST_F(SharedMemoryFaults, InjectsArriveAfterTheirSenderHasExited) {
  constexpr uint64_t count = 100;
  Node& receiver = add({.wait = FI_WAIT_FD});
  Peer peer{receiver, [](const Side& side) {
              side.serve();
              for (uint64_t i = 0; i < count; ++i) {
                const Bytes bytes = numbered_bytes(inline_size, i);
                check(fi_tinject(side.node.ep(), bytes.data(), bytes.size(), side.parent, i), "fi_tinject");
              }
              _exit(0);
            }};
  succeed(receiver.send(peer.address, {.flags = FI_DELIVERY_COMPLETE}));
  peer.child.channel().notify();
  peer.child.join();
  // This looks at the socket, and so learns of the end while the ring is still full.
  fid* queue = &receiver.cq()->fid;
  fi_trywait(receiver.domain().fabric(), &queue, 1);
  for (uint64_t i = 0; i < count; ++i) receive_numbered(*this, receiver, inline_size, i);
}

TEST_F(SharedMemoryFaults, AChildThatRanNoForkHandlerDoesNotHideItsParentsDeath) {
  Peer peer{a, [](const Side& side) {
              side.serve();
              // It keeps every descriptor, until the test closes the channel.
              if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) _exit(side.channel.readable(30'000) ? 0 : 1);
              side.channel.notify();
              pause();
            }};
  Transfer& watched = tripwire(peer);
  peer.child.channel().notify();
  hear(peer);
  kill(peer.child.pid(), SIGKILL);
  expect_error_within_a_second(watched);
}

// A long message that is still at its sender when that process goes, and a new process that has other bytes
// at the same address.
class Successors : public SharedMemoryFaults {
 protected:
  static constexpr const char* variable = "FORKVERBS_TEST_SUCCESSOR";

  static void map_buffer(uint64_t number) {
    require(
        mmap(buffer, rendezvous_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == buffer,
        "the address is taken");
    fabtests::fill_pattern({buffer, rendezvous_size}, number);
  }
  static void offer_message(const Side& side) {
    map_buffer(1);
    check(fi_tsend(side.node.ep(), buffer, rendezvous_size, nullptr, side.parent, 1, &side.node.blank(0)),
          "fi_tsend");
    side.network.succeed(send_numbered(side.node, side.parent, 8, 2));
    side.channel.send(mapped_rings().at(0));
    side.channel.await();
  }
  // The token lies in the rings, so the successor has memory there too.
  static void succeed_sender(std::span<std::byte> rings, int channel) {
    map_buffer(2);
    static_cast<void>(mmap(rings.data(), rings.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    fabtests::Channel{channel}.notify();
    pause();
  }
  std::span<std::byte> await_offer(const Peer& peer) {
    receive_numbered(*this, a, 8, 2);
    return hear<std::span<std::byte>>(peer);
  }
  // No poll has told the receiver that the sender is gone.
  void expect_no_message() { EXPECT_NE(next(a.receive({.size = rendezvous_size, .tag = 1})).err, 0); }

  static inline void* const buffer = reinterpret_cast<void*>(uintptr_t{0x5000'0000});
  // Runs before main.
  static inline const bool is_successor = [] {
    std::byte* rings = nullptr;
    size_t size = 0;
    const char* value = std::getenv(variable);
    // NOLINTNEXTLINE(cert-err34-c): the test wrote it
    if (value != nullptr && std::sscanf(value, "%p %zu", reinterpret_cast<void**>(&rings), &size) == 2)
      succeed_sender({rings, size}, STDIN_FILENO);
    return value != nullptr;
  }();
};

TEST_F(Successors, NothingIsReceivedFromAProgramThatTheSenderExecuted) {
  ASSERT_FALSE(is_successor);
  Peer peer{a, [](const Side& side) {
              offer_message(side);
              const std::span rings = mapped_rings().at(0);
              std::ostringstream value;
              value << rings.data() << ' ' << rings.size();
              setenv(variable, value.str().c_str(), 1);
              dup2(side.channel.fd(), STDIN_FILENO);
              execl("/proc/self/exe", "successor", nullptr);
            }};
  await_offer(peer);
  peer.child.channel().notify();
  peer.child.channel().await();
  expect_no_message();
}

TEST_F(Successors, NothingIsReceivedFromAProcessThatTookTheSendersPid) {
  Peer peer{a, offer_message};
  const std::span rings = await_offer(peer);
  const pid_t pid = peer.child.pid();
  peer.child.kill();
  std::optional<fabtests::Child> successor;
  try {
    successor.emplace([&](const fabtests::Channel& parent) { succeed_sender(rings, parent.fd()); },
                      [&] {
                        clone_args wanted{.exit_signal = SIGCHLD,
                                          .set_tid = reinterpret_cast<uintptr_t>(&pid),
                                          .set_tid_size = 1};
                        return static_cast<pid_t>(syscall(SYS_clone3, &wanted, sizeof wanted));
                      });
  } catch (const fabtests::Failure& failure) {
    GTEST_SKIP() << "choosing a PID needs root: " << failure.what();
  }
  successor->channel().await();
  expect_no_message();
}

TEST_F(Successors, NothingIsReceivedFromASenderThatHasGivenUp) {
  Peer peer{a, [](const Side& side) {
              offer_message(side);
              // This ends its connections at once, and leaves the rings mapped until the next poll.
              fabtests::Address name = side.node.name();
              name.bytes[2] = name.bytes[3] = 0;
              check(fi_setname(&side.node.ep()->fid, name.bytes, name.size), "fi_setname");
              side.channel.notify();
              pause();
            }};
  await_offer(peer);
  peer.child.channel().notify();
  peer.child.channel().await();
  expect_no_message();
}

TEST_F(SharedMemoryFaults, APeerThatScribblesOverItsRingsLosesItsConnectionAlone) {
  Node& bystander = add();
  for (const int fill : {0x00, 0xff, -1}) {
    Peer peer{a, [&](const Side& side) {
                side.serve();
                const std::span rings = mapped_rings().at(0);
                for (std::byte& each : rings) each = static_cast<std::byte>(fill < 0 ? random() : fill);
                side.channel.notify();
                pause();
              }};
    Transfer& watched = tripwire(peer);
    for (int i = 0; i < 3; ++i) succeed(a.send(peer.address, {.flags = FI_DELIVERY_COMPLETE}));
    peer.child.channel().notify();
    hear(peer);
    EXPECT_EQ(next(watched).err, EPROTO) << fill;
    exchange(bystander, a);
  }
}

TEST_F(SharedMemoryFaults, AWipedDoorbellDelaysAMessageAndLosesNone) {
  Node& b = add();
  exchange(b, a);
  linger();
  Transfer& received = a.receive();
  Transfer& sent = b.send(a);
  ASSERT_TRUE(std::ranges::any_of(mapped_doorbells(), [](std::span<std::byte> page) {
    return *reinterpret_cast<uint64_t*>(page.data()) != 0;
  }));
  for (const std::span<std::byte> page : mapped_doorbells()) std::ranges::fill(page, std::byte{});
  expect_delivered(sent, received);
}

// A long atomic has two ranges. The target's access to the first faults, after it has checked both, and the
// handler does what a peer could at that moment: it points the second at memory outside the region.
TEST_F(SharedMemoryFaults, AFrameThatChangesWhileItIsHandledReachesNoOtherMemory) {
  constexpr size_t size = 1024;
  static std::array<char, size> outside;
  static void* address_in_frame;
  Node& b = add();
  flush(b, a);
  const fabtests::Buffer region{a.domain(), 2 * size, fabtests::any_access};
  const auto [address, key] = region.remote();
  Transfer& operands = b.blank(2 * size);
  operands.fill(Bytes(2 * size, std::byte{1}));
  const fi_ioc values{operands.data(), operands.size()};
  const std::array ranges{fi_rma_ioc{address, size, key}, fi_rma_ioc{address + size, size, key}};
  const fi_msg_atomic request{&values, nullptr,  1,      b.address_of(a), ranges.data(),
                              2,       FI_UINT8, FI_BOR, &operands};
  check(fi_atomicmsg(b.ep(), &request, 0), "fi_atomicmsg");
  const std::span rings = mapped_rings().at(0);
  address_in_frame = memmem(rings.data(), rings.size(), &ranges[1], sizeof ranges[1]);
  ASSERT_NE(address_in_frame, nullptr);

  struct sigaction once {};
  struct sigaction usual {};
  once.sa_flags = SA_SIGINFO | SA_RESETHAND;
  once.sa_sigaction = [](int /*signal*/, siginfo_t* fault, void* /*context*/) {
    const char* elsewhere = outside.data();
    std::memcpy(std::exchange(address_in_frame, nullptr), &elsewhere, sizeof elsewhere);
    mprotect(fault->si_addr, 1, PROT_READ | PROT_WRITE);
  };
  check_errno(sigaction(SIGSEGV, &once, &usual), "sigaction");
  check_errno(mprotect(region.data(), 1, PROT_NONE), "mprotect");
  succeed(operands);
  sigaction(SIGSEGV, &usual, nullptr);
  EXPECT_EQ(address_in_frame, nullptr);
  EXPECT_EQ(region.data()[size], 1);
  EXPECT_EQ(outside, decltype(outside){});
}

// The abstract name that the node listens on, without its leading zero.
std::string socket_name(const Node& node) {
  std::ifstream sockets{"/proc/net/unix"};
  for (std::string word; sockets >> word;) {
    if (word.starts_with("@forkverbs/") && word.ends_with(":" + port_of(node.name()))) return word.substr(1);
  }
  fabtests::fail("the endpoint has no socket");
}

TEST_F(SharedMemoryFaults, AnotherUserIsHungUpOnAndGetsNoMemory) {
  if (geteuid() != 0) GTEST_SKIP() << "becoming another user needs root";
  const std::string name = socket_name(a);
  fabtests::Child stranger{[&](const fabtests::Channel&) {
    check_errno(setuid(1000), "setuid");
    sockaddr_un address{AF_UNIX};
    name.copy(&address.sun_path[1], name.size());
    const fabtests::Channel caller{socket(AF_UNIX, SOCK_SEQPACKET, 0)};
    check_errno(connect(caller.fd(), reinterpret_cast<sockaddr*>(&address),
                        offsetof(sockaddr_un, sun_path) + 1 + name.size()),
                "connect");
    // A caller of our own user would be left to send its request.
    char byte = 0;
    require(caller.readable(5000) && read(caller.fd(), &byte, 1) == 0, "it was not hung up on");
  }};
  until("the child to end", [&] { return stranger.finished(); });
  stranger.join();
}

TEST_F(SharedMemoryFaults, NothingIsSaidToAnotherUserThatHoldsAPeersName) {
  if (geteuid() != 0) GTEST_SKIP() << "becoming another user needs root";
  Node& gone = add();
  const std::string name = socket_name(gone);
  gone.close();
  fabtests::Child squatter{[&](const fabtests::Channel& parent) {
    check_errno(setuid(1000), "setuid");
    sockaddr_un address{AF_UNIX};
    name.copy(&address.sun_path[1], name.size());
    const int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    check_errno(bind(listener, reinterpret_cast<sockaddr*>(&address),
                     offsetof(sockaddr_un, sun_path) + 1 + name.size()),
                "bind");
    check_errno(listen(listener, 1), "listen");
    parent.notify();
    char byte = 0;
    require(read(accept(listener, nullptr, nullptr), &byte, 1) == 0, "it was sent a request");
  }};
  squatter.channel().await();
  EXPECT_NE(next(a.send(gone)).err, 0);
  squatter.join();
}

}  // namespace
}  // namespace rdm_test
