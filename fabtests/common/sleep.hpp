// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <initializer_list>

#include "fabtests/common/connection.hpp"

// Waiting that costs no processor time, for programs that wait long. A wake-up that is lost times out.
namespace fabtests {

inline constexpr EndpointOptions with_wait_fd{.wait = FI_WAIT_FD};

// Sleeps until one of the queues may have something, `other_fd` is readable, or the deadline passes.
void sleep_on(fid_fabric* fabric, std::initializer_list<fid*> queues, Deadline deadline, int other_fd = -1);

// Progresses an endpoint that has a wait fd until `is_done`, or until the deadline. Returns whether it is
// done. `other_fd` is for a condition that is not the endpoint's.
template <class Condition>
bool progress_until(Endpoint& endpoint, Deadline deadline, Condition is_done, int other_fd = -1) {
  while (!is_done()) {
    if (deadline.expired()) return false;
    if (endpoint.progress() == 0)
      sleep_on(endpoint.domain().fabric(), {&endpoint.cq()->fid}, deadline, other_fd);
  }
  return true;
}

// Each throws at the deadline.
int await_asleep(Endpoint& endpoint, Operation& operation, const char* what, Deadline deadline = {});
Event next_event(const Domain& domain, fid_eq* eq, Deadline deadline = {});

}  // namespace fabtests
