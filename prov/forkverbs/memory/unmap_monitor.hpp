// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/userfault.hpp"
#include "process/thread.hpp"

namespace forkverbs::memory {

// Tells the caches of a process when watched memory goes. The kernel holds the unmapping thread until
// the event is read, so the reading thread takes no lock and never allocates.
class UnmapMonitor {
 public:
  using Watch = IntervalTracker::Hold;

  // The thread runs from the first join to the last leave. A child has to join afresh.
  static Result<UnmapMonitor*> join() noexcept;
  void leave() noexcept;

  // mremap takes a mapping's marks to a new address, or spreads them over what it adds. This takes the
  // watch and the fork advice off such memory.
  static void sweep_if_running() noexcept;

  static bool has_watched_huge_pages() noexcept;

  // Fails for memory that could go without an event.
  Result<Watch> watch(Range bytes) noexcept;

  // Each watch can cost two mappings, and most of vm.max_map_count is for the application.
  bool is_full() const noexcept;

  const UnmapLog& log() const noexcept { return log_; }

  // At most one system call. An address is free for reuse just before its event reaches the log.
  bool may_have_event_under_way() const noexcept { return userfault_.may_have_event_under_way(); }

 private:
  Status start() noexcept;
  void stop() noexcept;
  void run() noexcept;
  void sweep() noexcept;
  Range reaching_neighbours(Range bytes) const noexcept;

  Userfault userfault_;
  IntervalTracker watches_{userfault_};
  UnmapLog log_;
  process::Descriptor stop_signal_;
  process::Thread thread_;
  size_t members_ = 0;
  size_t max_watches_ = 0;
  std::atomic<bool> broken_{false};
};

}  // namespace forkverbs::memory
