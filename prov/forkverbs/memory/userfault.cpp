// SPDX-License-Identifier: BSD-2-Clause
#include "memory/userfault.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <span>

#include "base/kernel.hpp"
#include "base/mappings.hpp"

namespace forkverbs::memory {
namespace {

int open_userfaultfd() noexcept {
  // Since Linux 5.11 an ordinary user needs this flag, UFFD_USER_MODE_ONLY. Before, it is refused.
  constexpr int user_mode_only = 1;
  const long fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | user_mode_only);
  return static_cast<int>(fd >= 0 || errno != EINVAL ? fd : syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK));
}

bool has_system_v_segment(Range pages) noexcept {
  ProcLines lines{"/proc/self/maps"};
  while (const auto line = lines.next()) {
    const auto mapping = parse_mapping(*line);
    if (!mapping || mapping->start >= pages.end) break;
    if (mapping->end > pages.start && mapping->path.starts_with("/SYSV")) return true;
  }
  return !lines.is_open();
}

Range range_of(const uffd_msg& event) noexcept {
  switch (event.event) {
    case UFFD_EVENT_UNMAP:
    case UFFD_EVENT_REMOVE: return {event.arg.remove.start, event.arg.remove.end};
    case UFFD_EVENT_REMAP: return {event.arg.remap.from, event.arg.remap.from + event.arg.remap.len};
    default: return all_addresses;
  }
}

}  // namespace

Status Userfault::open() noexcept {
  FV_TRY(fd_.assign(open_userfaultfd()));
  // Older ones have a flag, which the first of several events to end takes down.
  kernel_counts_events_ = kernel_is_at_least("5.15");
  uffdio_api api{.api = UFFD_API,
                 .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP |
                             UFFD_FEATURE_PAGEFAULT_FLAG_WP};
  if (ioctl(fd(), UFFDIO_API, &api) == 0) return {};
  const int error = errno;
  close();
  return fail(error);
}

Result<uint64_t> Userfault::enrol(Range pages) const noexcept {
  uffdio_register request{.range = {pages.start, pages.size()}, .mode = UFFDIO_REGISTER_MODE_WP};
  if (ioctl(fd(), UFFDIO_REGISTER, &request) != 0) return fail_errno();
  return uint64_t{request.ioctls};
}

int Userfault::mark(Range pages) noexcept {
  const auto ioctls = enrol(pages);
  if (!ioctls) return -ioctls.error();
  // shmdt raises no event. Of System V segments the kernel accepts only huge ones, which lack this ioctl.
  const bool has_huge_pages = (*ioctls & (uint64_t{1} << _UFFDIO_ZEROPAGE)) == 0;
  has_marked_huge_pages_ |= has_huge_pages;
  return has_huge_pages && has_system_v_segment(pages) ? EOPNOTSUPP : 0;
}

int Userfault::unmark(Range pages) noexcept {
  // The address may have gone to memory that another userfaultfd watches, and we could cancel its watch.
  if (!claim(pages)) return 0;
  uffdio_range range{pages.start, pages.size()};
  return ioctl(fd(), UFFDIO_UNREGISTER, &range) != 0 && errno == ENOMEM ? ENOMEM : 0;
}

// A file mapping is refused with EINVAL too, and should not pay for reading procfs at every transfer.
// Watching too much does no harm, so this tries each page size in turn.
Range Userfault::widen(Range pages) noexcept {
  for (size_t size = 2 * base_page_size(); size != 0 && size <= pages.start; size *= 2) {
    if (const Range wider = pages.rounded_out(size); claim(wider)) return wider;
  }
  return pages;
}

bool Userfault::may_have_event_under_way() const noexcept {
  if (!kernel_counts_events_) return true;
  // The kernel checks its count before it finds the range empty.
  uffdio_writeprotect nothing{};
  return ioctl(fd(), UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EAGAIN;
}

bool Userfault::read_events(UnmapLog& log) const noexcept {
  std::array<uffd_msg, 16> events;
  log.begin_writing();
  const ssize_t bytes = read(fd(), events.data(), sizeof events);
  const bool usable = bytes > 0 || (bytes < 0 && (errno == EAGAIN || errno == EINTR));
  const size_t count = bytes > 0 ? static_cast<size_t>(bytes) / sizeof(uffd_msg) : 0;
  for (const uffd_msg& event : std::span{events.data(), count}) log.write(range_of(event));
  if (!usable) log.write(all_addresses);
  log.end_writing();
  return usable;
}

}  // namespace forkverbs::memory
