// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/stopped_clock.hpp"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <ctime>

namespace fabtests::bench {
namespace {

constexpr clockid_t stoppable_clocks = CLOCK_BOOTTIME + 1;
timespec stopped_at[stoppable_clocks];
std::atomic<bool> clock_is_stopped;

int ask_kernel_for_time(clockid_t clock, timespec* time) {
  return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
}

// Libraries read the clock before this program's constructors run.
constinit auto* read_clock = ask_kernel_for_time;

[[gnu::constructor]] void use_vdso() {
  read_clock = reinterpret_cast<decltype(read_clock)>(dlsym(RTLD_NEXT, "clock_gettime"));
}

}  // namespace

StoppedClock::StoppedClock() {
  for (clockid_t clock = 0; clock < stoppable_clocks; ++clock) read_clock(clock, &stopped_at[clock]);
  clock_is_stopped = true;
}

StoppedClock::~StoppedClock() {
  clock_is_stopped = false;
}

void avoid_vdso() {
  read_clock = ask_kernel_for_time;
}

// It reads the clock even when that is stopped, so that a reading is never free.
extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t clock, timespec* time) noexcept {
  const int result = read_clock(clock, time);
  if (clock_is_stopped && clock >= 0 && clock < stoppable_clocks) *time = stopped_at[clock];
  return result;
}

}  // namespace fabtests::bench
