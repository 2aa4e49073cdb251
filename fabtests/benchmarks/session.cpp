// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/session.hpp"

#include <cstdio>

#include "fabtests/benchmarks/spy.hpp"
#include "fabtests/benchmarks/stopped_clock.hpp"

namespace fabtests::bench {
namespace {

// Each is tried in turn, until the device is always done before it is polled.
constexpr int settlings[] = {Traffic::yield, 1000, 20'000};
constexpr int connecting_nap = 2000;
constexpr int settling_down_nap = 25'000;

}  // namespace

Traffic& Session::traffic(const Setup& setup) {
  if (traffic_ && setup == setup_) return *traffic_;
  // Hurrying makes callgrind translate everything again, which pays only while rxm fills its pools.
  if (options_.provider.ends_with("rxm") && setup.type == FI_EP_RDM) meter_->set_hurried(true);
  close_traffic();
  setup_ = setup;
  transport_ = open_(*meter_, options_, setup);
  traffic_.emplace(*transport_);
  traffic_->set_settling(connecting_nap);
  traffic_->exchange(1, small_size);
  // The last connection events are read, and the providers stop expecting more, before any clock is stopped.
  traffic_->set_settling(settling_down_nap);
  for (const Side side : {client, server, client, server}) traffic_->visit(side);
  traffic_->set_settling(Traffic::yield);
  return *traffic_;
}

void Session::close_traffic() {
  traffic_.reset();
  transport_.reset();
}

void Session::report(const std::string& provider, const std::string& figure, double value) {
  std::printf("%s\t%s\t%.3f\n", provider.c_str(), figure.c_str(), value);
  std::fflush(stdout);
}

Session::Totals Session::count_in_lockstep(const std::string& label, const Run& run) {
  Traffic& traffic = *traffic_;
  const StoppedClock clock;
  traffic.set_lockstep(true);
  run();
  const uint64_t idle_polls = traffic.idle_polls();
  const uint64_t doorbells = traffic.doorbells();
  const uint64_t signalled = traffic.signalled();
  meter_->start();
  run();
  Totals totals{{"", meter_->stop(label)},
                {".doorbells", traffic.doorbells() - doorbells},
                {".signalled", traffic.signalled() - signalled}};
  traffic.set_lockstep(false);
  require(traffic.idle_polls() == idle_polls, "idle polls could not be kept out of the count");
  return totals;
}

Session::Totals Session::count_after_rehearsal(const std::string& label, const Run& run) {
  Traffic& traffic = *traffic_;
  const auto empty_polls_of_run = [&] {
    const uint64_t before = traffic.empty_polls();
    run();
    return traffic.empty_polls() - before;
  };
  for (const int settling : settlings) {
    traffic.set_settling(settling);
    const StoppedClock clock;
    // Timers that were due when the clock stopped fire here.
    for (const Side side : {client, server}) traffic.visit(side);
    // A rehearsal under the spy shows how many empty polls are the protocol's own.
    const uint64_t idle_polls = traffic.idle_polls();
    std::optional<VerbsSpy> spy(std::in_place);
    const uint64_t needed_polls = empty_polls_of_run();
    spy.reset();
    if (traffic.idle_polls() != idle_polls) continue;
    meter_->start();
    const uint64_t empty_polls = empty_polls_of_run();
    const double counted = meter_->stop(label);
    if (empty_polls > needed_polls) continue;

    traffic.set_settling(Traffic::yield);
    const VerbsCalls& calls = VerbsSpy::calls();
    return {{"", counted}, {".posts", calls.send_posts + calls.receive_posts}, {".polls", calls.polls}};
  }
  fail("idle polls could not be kept out of the count");
}

void Session::measure(const std::string& figure, size_t count, size_t rounds,
                      const std::function<void()>& round, Registering registering) {
  const auto run = [&] {
    for (size_t i = 0; i < rounds; ++i) round();
  };
  meter_->set_hurried(false);
  run();
  const uint64_t registered = registrations();
  const std::string label = options_.provider + "." + figure;
  Totals totals =
      connectx::Lockstep::is_possible() ? count_in_lockstep(label, run) : count_after_rehearsal(label, run);
  require(registering == Registering::freely || registrations() == registered,
          "memory was registered in steady state: the cache is off, or missed");

  const auto messages = static_cast<double>(count * rounds);
  for (const auto& [name, total] : meter_->details()) totals["." + name] = total;
  for (const auto& [suffix, total] : totals) report(figure + suffix, total / messages);
  report(figure + ".messages", messages);
}

void Session::measure(const std::string& name) {
  const size_t at = name.find('@');
  Pattern pattern = find_pattern(name.substr(0, at));
  if (at != std::string::npos) pattern.setup.shape = &find_shape(name.substr(at + 1));
  Traffic& on = traffic(pattern.setup);
  if (pattern.registering == Registering::new_memory) {
    // New memory at the old address must miss, or a count of no registrations would prove nothing.
    for (const Side side : {client, server}) {
      const Slice old = transport_->memory(side);
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
      check_errno(munmap(old.data, old.size), "munmap");
      require(mmap(old.data, old.size, PROT_READ | PROT_WRITE, flags, -1, 0) == old.data, "mmap failed");
    }
    const uint64_t registered = registrations();
    pattern.round(on, pattern.count, pattern.size);
    require(registrations() != registered, "new memory was not registered, so no cache is in use");
  }
  measure(
      name + meter_->figure_suffix(), pattern.count, pattern.rounds,
      [&] { pattern.round(on, pattern.count, pattern.size); }, pattern.registering);
}

}  // namespace fabtests::bench
