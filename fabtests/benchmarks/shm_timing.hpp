// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "fabtests/common/failure.hpp"
#include "fabtests/common/memory.hpp"
#include "fabtests/common/options.hpp"
#include "fabtests/common/process.hpp"

// Times tagged messages between two pinned processes of this host, through any library's Link. A Link is made
// from a channel to its peer. It has send() and receive(), which start a transfer, and wait(), which polls
// until all have ended.
namespace fabtests::bench {

inline constexpr size_t longest_timed = size_t{4} << 20;

// Pins this process to the first or the second of the processors that it may use.
inline void pin_to_processor(int which) {
  cpu_set_t set;
  check_errno(sched_getaffinity(0, sizeof set, &set), "sched_getaffinity");
  require(CPU_COUNT(&set) >= 2, "timing needs two processors");
  int processor = -1;
  for (int seen = 0; seen <= which;) seen += CPU_ISSET(++processor, &set) ? 1 : 0;
  CPU_ZERO(&set);
  CPU_SET(processor, &set);
  check_errno(sched_setaffinity(0, sizeof set, &set), "sched_setaffinity");
}

// As in the OSU benchmarks, each side sends from one buffer and receives into another, and touches neither.
template <class Link>
class Timing {
 public:
  Timing(const Channel& peer, bool leads) : peer_{peer}, leads_{leads}, link_{peer} {}

  // Nanoseconds for half a round trip.
  double latency(size_t size) {
    return time(size,
                [&] {
                  link_.receive(in_.data(), size);
                  if (!leads_) link_.wait();
                  link_.send(out_.data(), size);
                  link_.wait();
                }) /
           2;
  }

  // Nanoseconds for each message of a stream, which is acknowledged after every 64.
  double window(size_t size) {
    constexpr int messages = 64;
    return time(size,
                [&] {
                  if (leads_) {
                    link_.receive(in_.data(), size);
                    link_.wait();
                    for (int i = 0; i < messages; ++i) link_.send(out_.data(), size);
                  } else {
                    for (int i = 0; i < messages; ++i) link_.receive(in_.data(), size);
                    link_.send(out_.data(), size);
                    link_.wait();
                  }
                }) /
           messages;
  }

 private:
  // The median of short batches, after a warm-up. Nothing but rounds comes between them.
  template <class Round>
  double time(size_t size, Round round) {
    constexpr double batch_seconds = 0.002;
    constexpr size_t warm_up = 6;
    std::memset(out_.data(), static_cast<int>(++fill_), size);
    const auto seconds_for = [&](size_t rounds) {
      const double start = monotonic_seconds();
      for (size_t i = 0; i < rounds; ++i) round();
      link_.wait();
      return monotonic_seconds() - start;
    };
    size_t rounds = 2;
    seconds_for(rounds);
    while (agree(std::min(seconds_for(rounds), seconds_for(rounds)) < batch_seconds / 2)) rounds *= 2;
    for (size_t i = 0; i < warm_up; ++i) seconds_for(rounds);
    std::array<double, 5> seconds{};
    for (double& each : seconds) each = seconds_for(rounds);
    require(std::memcmp(in_.data(), out_.data(), size) == 0, "a message has the wrong bytes");
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2] / static_cast<double>(rounds) * 1e9;
  }

  bool agree(bool opinion) const {
    if (leads_) peer_.send(opinion);
    return leads_ ? opinion : peer_.receive<bool>();
  }

  const Channel& peer_;
  bool leads_;
  unsigned fill_ = 0;
  Mapping out_{longest_timed};
  Mapping in_{longest_timed};
  Link link_;
};

// Reads "latency=SIZE" or "window=SIZE" from each line of the input, and prints its nanoseconds. Both
// processes sleep between lines, so that several libraries can take short turns.
template <class Link>
void time_patterns() {
  struct Pattern {
    bool is_window;
    // Zero at the end.
    size_t size;
  };
  const auto read_pattern = [] {
    std::string line;
    if (!std::getline(std::cin, line)) return Pattern{};
    require(line.starts_with("window=") || line.starts_with("latency="), "give latency=SIZE or window=SIZE");
    return Pattern{line[0] == 'w',
                   static_cast<size_t>(parse_number("SIZE", &line[line.find('=') + 1], 1, longest_timed))};
  };
  const auto run = [&](const Channel& peer, bool leads) {
    pin_to_processor(leads ? 0 : 1);
    Timing<Link> timing{peer, leads};
    for (;;) {
      const Pattern pattern = leads ? read_pattern() : peer.receive<Pattern>();
      if (leads) peer.send(pattern);
      if (pattern.size == 0) return;
      const double nanoseconds =
          pattern.is_window ? timing.window(pattern.size) : timing.latency(pattern.size);
      if (leads) std::cout << std::fixed << nanoseconds << std::endl;
    }
  };
  Child follower{[&](const Channel& parent) { run(parent, false); }};
  run(follower.channel(), true);
  follower.join();
}

}  // namespace fabtests::bench
