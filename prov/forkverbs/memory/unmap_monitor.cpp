// SPDX-License-Identifier: BSD-2-Clause
#include "memory/unmap_monitor.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include "memory/address_space.hpp"
#include "memory/fork_guard.hpp"
#include "memory/fork_policy.hpp"

namespace forkverbs::memory {
namespace {

constinit process::PerProcess<UnmapMonitor> own_monitor;

}  // namespace

Result<UnmapMonitor*> UnmapMonitor::join() noexcept {
  const TrackerSection section;
  UnmapMonitor& monitor = own_monitor.get();
  if (monitor.members_ == 0) {
    if (const Status started = monitor.start(); !started) {
      monitor.stop();
      return fail(started.error());
    }
  }
  ++monitor.members_;
  return &monitor;
}

void UnmapMonitor::leave() noexcept {
  const TrackerSection section;
  if (--members_ != 0) return;
  // A child of _Fork keeps the file open. Memory that it still watched could then never be unmapped.
  sweep();
  stop();
}

void UnmapMonitor::sweep_if_running() noexcept {
  const TrackerSection section;
  if (UnmapMonitor& monitor = own_monitor.get(); monitor.members_ != 0) monitor.sweep();
}

bool UnmapMonitor::has_watched_huge_pages() noexcept {
  const TrackerSection section;
  return own_monitor.get().userfault_.has_marked_huge_pages();
}

Result<UnmapMonitor::Watch> UnmapMonitor::watch(Range bytes) noexcept {
  const TrackerSection section;
  if (broken_ || is_full()) return fail(FI_ENOSPC);
  // Advice splits mappings anyway, and a watch on a gap would hide stray advice there from sweep().
  if (const Range joined = withholds_pages() ? bytes : reaching_neighbours(bytes); joined != bytes) {
    if (auto watched = watches_.acquire(joined)) return watched;
  }
  return watches_.acquire(bytes);
}

// The kernel splits a mapping at each end of a watch. Watching the gaps as well keeps many nearby buffers
// in one piece.
Range UnmapMonitor::reaching_neighbours(Range bytes) const noexcept {
  constexpr size_t reach = size_t{256} << 10;
  const Range around{bytes.start - std::min(reach, bytes.start), bytes.end + reach};
  Range joined = bytes;
  watches_.for_each_unheld(around, [&](Range gap) {
    if (gap.contains(bytes.start) && gap.start != around.start) joined.start = gap.start;
    if (gap.contains(bytes.end - 1) && gap.end != around.end) joined.end = gap.end;
  });
  return joined;
}

bool UnmapMonitor::is_full() const noexcept {
  const TrackerSection section;
  return watches_.hold_count() >= max_watches_;
}

Status UnmapMonitor::start() noexcept {
  constexpr size_t mappings_per_watch = 2;
  constexpr size_t our_share = 4;
  FV_TRY(userfault_.open());
  FV_TRY(stop_signal_.assign(eventfd(0, EFD_CLOEXEC)));
  max_watches_ = max_map_count() / our_share / mappings_per_watch;
  broken_ = false;
  return thread_.start<&UnmapMonitor::run>(*this, "forkverbs-unmap");
}

void UnmapMonitor::stop() noexcept {
  if (thread_.is_running() && !broken_) eventfd_write(stop_signal_.get(), 1);
  thread_.join();
  stop_signal_.reset();
  userfault_.close();
}

void UnmapMonitor::run() noexcept {
  std::array<pollfd, 2> waits{{{userfault_.fd(), POLLIN, 0}, {stop_signal_.get(), POLLIN, 0}}};
  while (!broken_) {
    if (poll(waits.data(), waits.size(), -1) <= 0) continue;
    if (waits[0].revents != 0) {
      broken_ = !userfault_.read_events(log_);
    } else if (waits[1].revents == POLLIN) {
      return;
    } else {
      // The application has closed our descriptor. Nothing that is cached can be trusted from now on.
      broken_ = true;
      log_.begin_writing();
      log_.write(all_addresses);
      log_.end_writing();
    }
  }
}

void UnmapMonitor::sweep() noexcept {
  watches_.retry_stuck();
  MappingReader reader;
  while (const auto mapping = reader.next()) {
    if (!mapping->watched) continue;
    watches_.for_each_unheld(mapping->range, [&](Range stray) {
      if (!userfault_.claim(stray)) return;
      if (mapping->withheld) fork_tracker().unmark_unheld(stray);
      userfault_.unmark(stray);
    });
  }
}

}  // namespace forkverbs::memory
