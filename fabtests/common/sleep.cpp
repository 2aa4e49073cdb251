// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/sleep.hpp"

#include <poll.h>

#include <vector>

namespace fabtests {

void sleep_on(fid_fabric* fabric, std::initializer_list<fid*> queues, Deadline deadline, int other_fd) {
  std::vector<pollfd> fds{{other_fd, POLLIN, 0}};
  for (fid* queue : queues) {
    const int verdict = fi_trywait(fabric, &queue, 1);
    if (verdict == -FI_EAGAIN) return;
    check(verdict, "fi_trywait");
    check(fi_control(queue, FI_GETWAIT, &fds.emplace_back(pollfd{-1, POLLIN, 0}).fd), "FI_GETWAIT");
  }
  poll(fds.data(), fds.size(), deadline.milliseconds_left());
}

int await_asleep(Endpoint& endpoint, Operation& operation, const char* what, Deadline deadline) {
  if (!progress_until(endpoint, deadline, [&] { return operation.done; })) {
    throw Failure(std::string("timed out waiting for ") + what, FI_ETIMEDOUT);
  }
  return operation.error;
}

Event next_event(const Domain& domain, fid_eq* eq, Deadline deadline) {
  while (!deadline.expired()) {
    if (std::optional<Event> event = poll_event(eq)) return std::move(*event);
    sleep_on(domain.fabric(), {&eq->fid}, deadline);
  }
  throw Failure("timed out waiting for an event", FI_ETIMEDOUT);
}

}  // namespace fabtests
