// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/soak/lane.hpp"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "fabtests/common/sleep.hpp"

namespace fabtests::soak {
namespace {

Endpoint reach_server(const Ledger& ledger, size_t seat, const Domain& domain) {
  return connect_to(domain, domain.type() == FI_EP_RDM ? ledger.rdm_server : ledger.listeners[seat],
                    with_wait_fd);
}

}  // namespace

Lane::Lane(Ledger& ledger, size_t index, const Domain& domain)
    : ledger_(ledger),
      seat_(static_cast<uint8_t>(2 * index)),
      domain_(domain),
      random_(ledger.seed * lane_count + index),
      buffer_(domain, 2 * Talker::room),
      endpoint_(reach_server(ledger, seat_, domain)),
      talker_(ledger, {seat_, 0, 0}, endpoint_, buffer_) {
  talker_.start_burst();
  talker_.finish_burst();
}

// Forks come first when processor time is short.
void Lane::run(Deadline end, double forks_per_second) {
  constexpr useconds_t longest_rest = 400'000;
  for (double next_fork = monotonic_seconds(); !end.expired();) {
    talker_.start_burst();
    if (monotonic_seconds() >= next_fork) {
      next_fork += 1 / forks_per_second;
      fork_during_burst();
    } else {
      talker_.finish_burst();
      usleep(std::min(longest_rest, static_cast<useconds_t>(1e5 / forks_per_second)));
    }
  }
}

void Lane::fork_during_burst() {
  const auto seat = static_cast<uint8_t>(seat_ + 1);
  const Label first{seat, (ledger_.current_turn[seat] + 1) & Label::turn_mask, 0};
  // The choices depend on the seed and the turn alone, not on timing.
  random_.seed(ledger_.pattern_of(first, 1));
  Stream& stream = ledger_.stream_of(first);
  stream.confirmed = stream.received = stream.seen = 0;
  stream.is_doomed = random_() % 4 == 0;
  stream.is_over = false;
  ledger_.current_turn[seat] = stream.turn = first.turn;

  const auto way = static_cast<Way>(random_() % 3);
  Child child([&](const Channel& parent) { talk_as_child(first, way, parent); });
  ++ledger_.forks;
  talker_.finish_burst();
  if (stream.is_doomed) {
    kill_at_random(child);
  } else {
    child.channel().readable(Deadline().milliseconds_left());
    child.join();
  }
  stream.is_over = true;
  for (Deadline deadline; stream.received < stream.confirmed;)
    deadline.pause("a message whose send succeeded");
}

void Lane::kill_at_random(Child& child) {
  constexpr useconds_t longest_delay = 60'000;
  // The others die early: while they open or connect.
  if (random_() % 3 != 0) child.channel().readable(Deadline().milliseconds_left());
  usleep(random_() % longest_delay);
  child.kill();
  const Outcome outcome = child.wait();
  if (outcome.kind != Outcome::Kind::signalled || outcome.code != SIGKILL)
    fail("child: " + outcome.describe());
  ++ledger_.kills;
}

void Lane::talk_as_child(Label first, Way way, const Channel& parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::optional<Domain> domain;
  std::optional<Buffer> buffer;
  std::optional<Endpoint> endpoint;
  if (way == Way::new_domain) buffer.emplace(domain.emplace(duplicate(domain_.info())), buffer_.size());
  // A connection stays with the parent.
  if (way != Way::inherited_endpoint || domain_.type() == FI_EP_MSG) {
    endpoint.emplace(reach_server(ledger_, first.seat, domain ? *domain : domain_));
  }

  Talker talker(ledger_, first, endpoint ? *endpoint : endpoint_, buffer ? *buffer : buffer_);
  talker.start_burst();
  talker.finish_burst();
  if (!ledger_.stream_of(first).is_doomed) return;
  for (parent.notify();; talker.finish_burst()) talker.start_burst();
}

}  // namespace fabtests::soak
