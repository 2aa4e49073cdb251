// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/deadline.hpp"

#include <rdma/fi_errno.h>
#include <sched.h>
#include <unistd.h>

#include <ctime>

#include "fabtests/common/failure.hpp"

namespace fabtests {
namespace {

constexpr unsigned turns_before_napping = 16;
constexpr unsigned turns_before_dozing = 64;
constexpr useconds_t nap = 200;
constexpr useconds_t doze = 2000;

double default_seconds = 30;

}  // namespace

double monotonic_seconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

double patience() {
  return default_seconds;
}

void set_patience(double seconds) {
  default_seconds = seconds;
}

int Deadline::milliseconds_left() const {
  const double left = end_ - monotonic_seconds();
  return left > 0 ? static_cast<int>(left * 1000) + 1 : 0;
}

void Deadline::pause(const char* awaited) {
  if (expired()) throw Failure(std::string("timed out waiting for ") + awaited, FI_ETIMEDOUT);
  if (++turns_ < turns_before_napping) {
    sched_yield();
  } else {
    usleep(turns_ < turns_before_dozing ? nap : doze);
  }
}

}  // namespace fabtests
