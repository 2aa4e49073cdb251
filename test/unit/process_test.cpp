// SPDX-License-Identifier: BSD-2-Clause
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <csignal>
#include <latch>
#include <thread>

#include "process/descriptor.hpp"
#include "process/locks.hpp"
#include "process/thread.hpp"
#include "test/unit/memory_support.hpp"

namespace forkverbs::process {
namespace {

using memory::expect_in_child;

pid_t fork_without_handlers() {
  return static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, nullptr, nullptr, nullptr, nullptr));
}

pid_t fork_in_signal_handler() {
  static volatile sig_atomic_t result = -1;
  const auto previous = signal(SIGUSR1, [](int) { result = fork(); });
  raise(SIGUSR1);
  signal(SIGUSR1, previous);
  return result;
}

bool is_open(int fd) {
  return fcntl(fd, F_GETFD) >= 0;
}

std::string fork_name(const testing::TestParamInfo<pid_t (*)()>& kind) {
  return std::array{"Plain", "Raw", "Signal"}[kind.index];
}

class AnyFork : public testing::TestWithParam<pid_t (*)()> {};
INSTANTIATE_TEST_SUITE_P(Process, AnyFork,
                         testing::Values(fork, fork_without_handlers, fork_in_signal_handler), fork_name);

TEST(Locks, ALockOfAnEarlierRankIsOutOfOrder) {
  ObjectLock domain{Rank::domain};
  const std::lock_guard held{domain};
  EXPECT_FALSE(is_in_rank_order(global_lock(Rank::control)));
  EXPECT_TRUE(is_in_rank_order(domain));
  EXPECT_TRUE(is_in_rank_order(global_lock(Rank::cache)));
}

TEST_P(AnyFork, EachGenerationHasANewEpoch) {
  const Identity parent = current_identity();
  const Origin origin;
  expect_in_child(
      [&] {
        EXPECT_FALSE(is_current(parent.epoch));
        EXPECT_TRUE(origin.is_inherited());
        const Identity child = current_identity();
        EXPECT_EQ(child.pid, getpid());
        EXPECT_GT(child.epoch, parent.epoch);
        expect_in_child([&] { EXPECT_GT(current_epoch(), child.epoch); }, GetParam());
      },
      GetParam());
  EXPECT_TRUE(current_identity() == parent);
  EXPECT_FALSE(origin.is_inherited());
}

TEST_P(AnyFork, AChildGetsAFreshPerProcessValue) {
  PerProcess<int> value;
  value.get() = 42;
  expect_in_child([&] { EXPECT_EQ(value.get(), 0); }, GetParam());
  EXPECT_EQ(value.get(), 42);
}

TEST_P(AnyFork, ALockThatTheForkerHeldIsFreeAndTornInTheChild) {
  ObjectLock held{Rank::domain};
  ObjectLock idle{Rank::domain};
  const std::lock_guard guard{held};
  expect_in_child(
      [&] {
        current_epoch();
        EXPECT_FALSE(holds_any_lock());
        EXPECT_TRUE(held.take_torn());
        EXPECT_FALSE(held.take_torn());
        EXPECT_FALSE(idle.take_torn());
      },
      GetParam());
  EXPECT_TRUE(held.held_by_this_thread());
}

TEST_P(AnyFork, AChildLetsGoOfDescriptors) {
  Descriptor owned;
  Descriptor published{Descriptor::Kind::published};
  ASSERT_TRUE(owned.assign(eventfd(0, EFD_CLOEXEC)));
  ASSERT_TRUE(published.assign(eventfd(0, EFD_CLOEXEC)));
  const int owned_number = owned.get();
  pollfd wait{published.get(), POLLIN, 0};
  expect_in_child(
      [&] {
        current_epoch();
        EXPECT_FALSE(is_open(owned_number));
        EXPECT_EQ(published.get(), -1);
        EXPECT_EQ(poll(&wait, 1, 0), 1) << "a sleeper must wake, and come to be revived";
        ASSERT_TRUE(published.assign(eventfd(0, EFD_CLOEXEC)));
        EXPECT_EQ(published.get(), wait.fd);
        EXPECT_EQ(poll(&wait, 1, 0), 0);
        eventfd_write(wait.fd, 1);
      },
      GetParam());
  EXPECT_TRUE(is_open(owned_number));
  EXPECT_EQ(poll(&wait, 1, 0), 0);
}

TEST(Descriptor, LeavesAloneAFileThatTookItsNumber) {
  Descriptor descriptor;
  ASSERT_TRUE(descriptor.assign(eventfd(0, EFD_CLOEXEC)));
  const fabtests::Channel other{eventfd(0, 0)};
  const fabtests::Channel usurper{dup2(other.fd(), descriptor.get())};
  expect_in_child([&] { EXPECT_TRUE(is_open(usurper.fd())); });
  descriptor.reset();
  EXPECT_TRUE(is_open(usurper.fd()));
}

TEST(Locks, AForkNeverComesInTheMiddleOfAnotherThreadsUpdate) {
  ObjectLock lock{Rank::domain};
  std::array<volatile int, 2> halves{};
  std::jthread updater{[&](const std::stop_token& stop) {
    for (int value = 1; !stop.stop_requested(); ++value) {
      {
        const std::lock_guard guard{lock};
        halves[0] = value;
        usleep(200);
        halves[1] = value;
      }
      usleep(20);
    }
  }};
  for (int round = 0; round < 20; ++round) {
    expect_in_child([&] {
      const std::lock_guard guard{lock};
      EXPECT_EQ(halves[0], halves[1]);
      EXPECT_FALSE(lock.take_torn());
    });
  }
}

TEST(Locks, ExcludeOtherThreadsAndAdmitTheOwner) {
  constexpr int rounds = 20'000;
  Mutex mutex;
  int total = 0;
  const auto add = [&] {
    for (int i = 0; i < rounds; ++i) {
      const std::lock_guard outer{mutex};
      const int before = total;
      { const std::lock_guard inner{mutex}; }
      if (i % 1000 == 0) std::this_thread::yield();
      total = before + 1;
    }
  };
  { const std::array<std::jthread, 3> threads{std::jthread{add}, std::jthread{add}, std::jthread{add}}; }
  EXPECT_EQ(total, 3 * rounds);
}

TEST(Locks, TryingFailsWhoeverHoldsTheLock) {
  Mutex mutex;
  ASSERT_TRUE(mutex.try_lock());
  EXPECT_FALSE(mutex.try_lock());
  std::jthread{[&] { EXPECT_FALSE(mutex.try_lock()); }}.join();
  mutex.unlock();
  EXPECT_FALSE(mutex.held_by_this_thread());
}

TEST(Locks, SixteenThreadsPinAtOnceAndAForkWaitsForThemAll) {
  constexpr int at_once = 16;
  std::atomic<int> inside = 0;
  std::latch full{at_once};
  std::vector<std::jthread> threads;
  const auto pin = [&](bool is_among_first) {
    const PinningSection section;
    EXPECT_LE(++inside, at_once);
    if (is_among_first) full.arrive_and_wait();
    usleep(20'000);
    --inside;
  };
  while (threads.size() < at_once) threads.emplace_back(pin, true);
  full.wait();
  threads.emplace_back(pin, false);
  expect_in_child([&] {
    const PinningSection section;
    EXPECT_EQ(inside, 0);
  });
}

TEST(ForkHooks, RunOnceEachWithTheLocksHeld) {
  // In a child, so that the hooks stay out of other tests.
  expect_in_child([] {
    static std::string calls;
    set_fork_hooks({[]() noexcept { calls += holds_any_lock() ? "prepare " : "unlocked "; },
                    []() noexcept { calls += "parent"; }, []() noexcept { calls += "child"; }});
    expect_in_child([] { EXPECT_EQ(calls, "prepare child"); });
    EXPECT_EQ(calls, "prepare parent");
    EXPECT_FALSE(holds_any_lock());
  });
}

TEST(ForkHooks, ASignalHandlerThatForksWaitsForTheForkThatIsBeingPrepared) {
  expect_in_child([] {
    static std::string calls;
    signal(SIGUSR1, [](int) {
      if (fork() == 0) _exit(0);
    });
    const auto prepare = []() noexcept {
      calls += "(";
      if (calls == "(") raise(SIGUSR1);
      calls += "prepared";
    };
    set_fork_hooks({prepare, []() noexcept { calls += ")"; }, nullptr});
    if (fork() == 0) _exit(0);
    EXPECT_EQ(calls, "(prepared)(prepared)");
  });
}

TEST(Thread, TakesNoSignalsAndIsNotAChilds) {
  struct Worker {
    void run() { pthread_sigmask(SIG_BLOCK, nullptr, &blocked); }
    sigset_t blocked{};
  } worker;
  Thread thread;
  ASSERT_TRUE(thread.start<&Worker::run>(worker, "test"));
  expect_in_child([&] {
    EXPECT_FALSE(thread.is_running());
    thread.join();
  });
  EXPECT_TRUE(thread.is_running());
  thread.join();
  EXPECT_EQ(sigismember(&worker.blocked, SIGTERM), 1);
}

}  // namespace
}  // namespace forkverbs::process
