// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/interval_tracker.hpp"
#include "memory/unmap_log.hpp"
#include "process/descriptor.hpp"

namespace forkverbs::memory {

// A userfaultfd that reports when marked pages are unmapped, moved or discarded. Pages are registered for
// write protection that is never switched on, so no fault ever comes to it.
class Userfault final : public Marker {
 public:
  // Call these two in a TrackerSection.
  Status open() noexcept;
  void close() noexcept { fd_.reset(); }

  int fd() const noexcept { return fd_.get(); }

  int mark(Range pages) noexcept override;
  int unmark(Range pages) noexcept override;
  Range widen(Range pages) noexcept override;

  bool has_marked_huge_pages() const noexcept { return has_marked_huge_pages_; }

  // Whether the range can be ours, which it then is: it has no file mapping, and no other userfaultfd.
  bool claim(Range pages) const noexcept { return enrol(pages).has_value(); }

  // False only if the event of every change to marked pages has been read.
  bool may_have_event_under_way() const noexcept;

  // Moves waiting events to the log. False if the descriptor is no longer usable.
  bool read_events(UnmapLog& log) const noexcept;

 private:
  // The ioctls that the range supports.
  Result<uint64_t> enrol(Range pages) const noexcept;

  process::Descriptor fd_;
  bool kernel_counts_events_ = false;
  bool has_marked_huge_pages_ = false;
};

}  // namespace forkverbs::memory
