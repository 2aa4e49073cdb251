// SPDX-License-Identifier: BSD-2-Clause
#pragma once

namespace fabtests {

double monotonic_seconds();

// How long a default-constructed Deadline lasts: 30 s until it is set.
double patience();
void set_patience(double seconds);

class Deadline {
 public:
  Deadline() : Deadline(patience()) {}
  explicit Deadline(double seconds) : end_(monotonic_seconds() + seconds) {}

  bool expired() const { return monotonic_seconds() >= end_; }
  int milliseconds_left() const;

  // One idle turn of a polling loop. It yields at first and then naps, since the peer may need this core.
  // Past the deadline it throws FI_ETIMEDOUT, naming what was awaited.
  void pause(const char* awaited);

 private:
  double end_;
  unsigned turns_ = 0;
};

}  // namespace fabtests
