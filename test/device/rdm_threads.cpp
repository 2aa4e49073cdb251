// SPDX-License-Identifier: BSD-2-Clause

// Threads that use endpoints of one domain.
#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

// A page that stops the first thread to read it, wherever that thread stands, until release().
class Trap {
 public:
  Trap() {
    page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    is_holding = is_released = false;
    previous_ = std::signal(SIGSEGV, hold);
  }
  Trap(const Trap&) = delete;
  Trap& operator=(const Trap&) = delete;
  ~Trap() {
    static_cast<void>(std::signal(SIGSEGV, previous_));
    munmap(page, 1);
  }

  static inline void* page;
  static inline std::atomic<bool> is_holding;
  static inline std::atomic<bool> is_released;

 private:
  // It gives up in the end, so that a failed test ends.
  static void hold(int /*signal*/) {
    is_holding = true;
    for (int waited_ms = 0; !is_released && waited_ms < 10'000; ++waited_ms) usleep(1000);
    is_holding = false;
    mprotect(page, 1, PROT_READ);
  }

  sighandler_t previous_;
};

class OwnEndpoints : public RdmTest, public testing::WithParamInterface<fi_threading> {};

TEST_P(OwnEndpoints, AThreadThatStopsInsideACallHoldsUpNoOther) {
  Node& stopped = add({.threading = GetParam()});
  Node& sibling = add({.threading = GetParam(), .sibling = &stopped});
  Node& remote = add();
  exchange(stopped, remote);
  exchange(sibling, remote);
  exchange(remote, sibling);
  const fi_addr_t to = stopped.address_of(remote);
  stopped.paused = true;

  const Trap trap;
  const std::jthread thread{[&] { EXPECT_EQ(fi_tinject(stopped.ep(), Trap::page, 8, to, 1), 0); }};
  until("the thread to stop", [] { return Trap::is_holding.load(); });
  exchange(sibling, remote);
  exchange(remote, sibling);
  EXPECT_TRUE(Trap::is_holding);
  Trap::is_released = true;
}

INSTANTIATE_TEST_SUITE_P(Threads, OwnEndpoints, testing::Values(FI_THREAD_SAFE, FI_THREAD_COMPLETION));

using Threads = RdmTest;

// Each binding merges the locks of two endpoints, which other threads are using.
TEST_F(Threads, EndpointsComeToShareACounterWhileTheyRun) {
  Node& first = add({.enable = false});
  fid_cntr* counter = first.add_counter(FI_SEND);
  first.enable();
  std::atomic<bool> should_stop = false;
  {
    const std::jthread reader{[&] {
      while (!should_stop) {
        fi_cntr_read(counter);
        std::this_thread::yield();
      }
    }};
    for (uint64_t sent = 1; sent <= 6; ++sent) {
      Node& next = add({.enable = false, .sibling = &first});
      EXPECT_EQ(fi_ep_bind(next.ep(), &counter->fid, FI_SEND), 0);
      next.enable();
      exchange(next, first, rendezvous_size);
      EXPECT_EQ(fi_cntr_read(counter), sent);
      next.close();
    }
    should_stop = true;
  }
}

}  // namespace
}  // namespace rdm_test
