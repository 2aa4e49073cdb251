// SPDX-License-Identifier: BSD-2-Clause
#include "core/wait_object.hpp"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "verbs/handle.hpp"

namespace forkverbs::core {

Status FdSet::open() noexcept {
  const Status status = epoll_.assign(epoll_create1(EPOLL_CLOEXEC));
  return status ? status : verbs::report_failure("create an epoll set", status.error());
}

Status FdSet::add(int fd, uint32_t mark, Trigger trigger) noexcept {
  return add(fd, epoll_data_t{.u64 = mark}, trigger);
}

Status FdSet::add_owned(int fd, void* owner, Trigger trigger) noexcept {
  return add(fd, epoll_data_t{.ptr = owner}, trigger);
}

Status FdSet::add(int fd, epoll_data_t data, Trigger trigger) noexcept {
  epoll_event event{.events = EPOLLIN, .data = data};
  if (trigger == Trigger::edge) event.events |= EPOLLET;
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0 || errno == EEXIST) return {};
  return verbs::report_failure("watch a descriptor", errno);
}

void FdSet::remove(int fd) noexcept {
  if (epoll_.get() >= 0 && fd >= 0) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

uint32_t FdSet::ready() const noexcept {
  std::array<epoll_event, 8> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  uint32_t marks = 0;
  for (int i = 0; i < count; ++i) marks |= static_cast<uint32_t>(events[i].data.u64);
  return marks;
}

std::span<void*> FdSet::ready_owners(Owners& owners) const noexcept {
  std::array<epoll_event, std::tuple_size_v<Owners>> events;
  const int count = std::max(epoll_wait(epoll_.get(), events.data(), events.size(), 0), 0);
  for (int i = 0; i < count; ++i) owners[i] = events[i].data.ptr;
  return std::span{owners}.first(count);
}

bool FdSet::sleep(int timeout_ms) const {
  // Unlike epoll_wait, this wakes every thread that sleeps here.
  pollfd watched{.fd = epoll_.get(), .events = POLLIN};
  return poll(&watched, 1, timeout_ms) >= 0 || errno != EINTR;
}

Status WaitObject::check(fi_wait_obj kind) noexcept {
  switch (kind) {
    case FI_WAIT_NONE:
    case FI_WAIT_UNSPEC:
    case FI_WAIT_SET:
    case FI_WAIT_FD:
    case FI_WAIT_POLLFD:
    case FI_WAIT_YIELD: return {};
    default:
      FV_WARN(FI_LOG_CORE, "wait object %d is not supported: use FI_WAIT_FD or FI_WAIT_UNSPEC", kind);
      return fail(FI_ENOSYS);
  }
}

Status WaitObject::build() noexcept {
  if (!has_fd()) return {};
  FV_TRY(set_.open());
  if (const Status status = wake_fd_.assign(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); !status) {
    return verbs::report_failure("create an eventfd", status.error());
  }
  rung_ = false;
  return set_.add(wake_fd_.get());
}

Status WaitObject::watch(int fd, Trigger trigger) noexcept {
  return has_fd() ? set_.add(fd, 0, trigger) : Status{};
}

void WaitObject::unwatch(int fd) noexcept {
  set_.remove(fd);
}

void WaitObject::forget_edges() noexcept {
  if (fd() >= 0) set_.ready();
}

void WaitObject::wake() noexcept {
  if (wake_fd_.get() < 0) return;
  eventfd_write(wake_fd_.get(), 1);
  rung_ = true;
}

void WaitObject::clear() noexcept {
  eventfd_t rings = 0;
  if (rung_.exchange(false)) eventfd_read(wake_fd_.get(), &rings);
}

bool WaitObject::sleep(int timeout_ms) const {
  if (has_fd()) return set_.sleep(timeout_ms);
  pthread_testcancel();
  sched_yield();
  return true;
}

int WaitObject::control(int command, void* argument) const noexcept {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  if (argument == nullptr) return -FI_EINVAL;
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj*>(argument) = kind_;
    return 0;
  }
  if (!has_fd()) return -FI_ENODATA;
  if (kind_ != FI_WAIT_POLLFD) {
    *static_cast<int*>(argument) = fd();
    return 0;
  }
  auto& list = *static_cast<fi_wait_pollfd*>(argument);
  list.change_index = 1;
  if (std::exchange(list.nfds, 1) == 0) return -FI_ETOOSMALL;
  *list.fd = {.fd = fd(), .events = POLLIN};
  return 0;
}

}  // namespace forkverbs::core
