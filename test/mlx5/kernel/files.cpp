// SPDX-License-Identifier: BSD-2-Clause
#include "test/mlx5/kernel/files.hpp"

#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <system_error>

namespace connectx {
namespace {

size_t unpinned_count = 0;
int unpinned_reason = 0;

std::string path_of(pid_t process, int fd) {
  return "/proc/" + std::to_string(process) + "/fd/" + std::to_string(fd);
}

bool may_lock_any_amount(pid_t process) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, process};
  __user_cap_data_struct sets[2]{};
  return syscall(SYS_capget, &header, sets) == 0 && (sets[0].effective & (1U << CAP_IPC_LOCK)) != 0;
}

}  // namespace

bool EventFile::is_at(pid_t process, int fd) const {
  struct stat ours {};
  struct stat theirs {};
  return fstat(pipe_.get(), &ours) == 0 && stat(path_of(process, fd).c_str(), &theirs) == 0 &&
         ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

bool EventFile::is_closed() const {
  pollfd end{pipe_.get(), 0};
  return poll(&end, 1, 0) > 0;
}

void EventFile::push(ConstBytes event) const {
  // The kernel's queue has no bound. If the program has closed its end, the event is lost.
  while (write(pipe_.get(), event.data(), event.size()) < 0 && errno == EAGAIN) {
    checked(fcntl(pipe_.get(), F_SETPIPE_SZ, 2 * fcntl(pipe_.get(), F_GETPIPE_SZ)), "growing an event queue");
  }
}

uint32_t EventFile::withdraw(uint64_t object, size_t event_size) const {
  const Descriptor reader{checked(
      open(path_of(getpid(), pipe_.get()).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "event queue")};
  std::vector<std::byte> events(static_cast<size_t>(fcntl(pipe_.get(), F_GETPIPE_SZ)));
  events.resize(static_cast<size_t>(std::max<ssize_t>(read(reader.get(), events.data(), events.size()), 0)));
  uint32_t withdrawn = 0;
  for (size_t at = 0; at + event_size <= events.size(); at += event_size) {
    if (std::memcmp(&events[at], &object, sizeof object) == 0) {
      ++withdrawn;
    } else {
      push({&events[at], event_size});
    }
  }
  return withdrawn;
}

Caller::Caller(std::shared_ptr<Process> process, const Request& request)
    : process_(std::move(process)), request_(request) {
  if (request.answered == Step::open_ring) adopt_ring();
  if (request.answered != Step::pin) return;
  require(request.answer >= 0, -request.answer);
  if (request.answer == 0) return;
  auto& pinned = process_->calls[request.result];
  require(!pinned.empty(), EINVAL);
  Pages& pages = *pinned.back();
  const int error = process_->pins && !pages.slot() ? ENOSPC : request.answer;
  pages.give_up_slot();
  trace("unpinned pid=%d address=%#" PRIx64 " error=%d", pid(), pages.address(), error);
  // io_uring takes no read-only memory and no files, on any host.
  if (!switches.pins || error == EFAULT || error == EOPNOTSUPP) return;
  ++unpinned_count;
  unpinned_reason = error;
}

void Caller::adopt_ring() {
  process_->was_asked_for_ring = true;
  if (request_.answer < 0 || process_->pins) return;
  Descriptor ring{syscall(SYS_pidfd_getfd, process_->pidfd.get(), request_.answer, 0)};
  try {
    if (ring) process_->pins.emplace(std::move(ring), request_.ring);
  } catch (const std::system_error& error) {
    trace("no-ring pid=%d error=%d", pid(), error.code().value());
  }
}

// Most users have a small limit that they cannot raise, so only one that the program has lowered counts.
void Caller::check_locked_limit() const {
  rlimit ours{};
  getrlimit(RLIMIT_MEMLOCK, &ours);
  if (request_.locked_limit >= ours.rlim_cur) return;
  require(process_->locked_bytes <= request_.locked_limit || may_lock_any_amount(pid()), ENOMEM);
}

std::shared_ptr<Pages> Caller::pin(uint64_t address, uint64_t length, bool writable) {
  require(length != 0 && address + length > address, EINVAL);
  if (switches.pins && !process_->was_asked_for_ring) throw Reply{.step = Step::open_ring};
  auto& pinned = process_->calls[request_.result];
  for (const auto& pages : pinned) {
    if (pages->address() == address && pages->length() == length) return pages;
  }
  const auto slot = pinned.emplace_back(std::make_shared<Pages>(process_, address, length))->slot();
  check_locked_limit();
  throw Reply{.step = Step::pin,
              .writable = writable,
              .ring = slot ? process_->pins->fd() : -1,
              .slot = slot.value_or(0),
              .address = address,
              .length = length};
}

std::shared_ptr<EventFile> Caller::open_event_file() {
  if (request_.answered != Step::open_pipe) throw Reply{.step = Step::open_pipe};
  require(request_.answer >= 0, -request_.answer);
  Descriptor pipe{open(path_of(pid(), request_.answer).c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC)};
  require(static_cast<bool>(pipe), ENFILE);
  return std::make_shared<EventFile>(std::move(pipe), request_.answer);
}

std::string describe_unpinned() {
  if (unpinned_count == 0) return {};
  return std::to_string(unpinned_count) +
         " ranges were reached by address, since io_uring could not pin them: " +
         std::strerror(unpinned_reason);
}

}  // namespace connectx
