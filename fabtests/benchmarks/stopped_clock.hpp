// SPDX-License-Identifier: BSD-2-Clause
#pragma once

namespace fabtests::bench {

// Stops clock_gettime while it lives. A counted message takes a thousand times longer than a real one, so
// a provider's timers would otherwise fire for each.
class StoppedClock {
 public:
  StoppedClock();
  StoppedClock(const StoppedClock&) = delete;
  StoppedClock& operator=(const StoppedClock&) = delete;
  ~StoppedClock();
};

// Makes clock_gettime a system call, as it is under valgrind. The vDSO starts again if a tick interrupts
// it, so single steps may never get through.
void avoid_vdso();

}  // namespace fabtests::bench
