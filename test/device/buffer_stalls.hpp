// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdint>
#include <functional>

// Stops threads inside the provider, by standing in for functions of the C library and of libibverbs.
// This makes a race certain that the scheduler would bring about only now and then.
namespace buffer_test {

enum class Call : uint8_t {
  // The thread "forkverbs-unmap" has an event to read. The kernel holds whoever caused it until then.
  unmap_event,
  registration,
  deregistration,
};

// Holds the next thread that makes the call, unless that is the thread that made the Stall.
// It lets go by itself when patience runs out, so that a failed test ends.
class Stall {
 public:
  explicit Stall(Call call);
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() { release(); }

  bool is_holding() const;
  // Throws if no thread comes.
  void await_thread() const;
  void release() const;

 private:
  Call call_;
};

// While it lives, runs `action` before this thread's first request to a userfaultfd.
class BeforeUserfaultRequest {
 public:
  explicit BeforeUserfaultRequest(std::function<void()> action);
  BeforeUserfaultRequest(const BeforeUserfaultRequest&) = delete;
  BeforeUserfaultRequest& operator=(const BeforeUserfaultRequest&) = delete;
  ~BeforeUserfaultRequest();

 private:
  std::function<void()> action_;
};

// How often "forkverbs-unmap" has dealt with its events, and gone back to waiting.
uint64_t monitor_rounds();
// Calls of ibv_reg_mr, in all threads.
uint64_t registrations();

}  // namespace buffer_test
