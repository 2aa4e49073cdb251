// SPDX-License-Identifier: BSD-2-Clause
#include <algorithm>

#include "fabtests/benchmarks/session.hpp"

namespace fabtests::bench {
namespace {

constexpr size_t large_window = 4;
constexpr size_t trials = 5;
constexpr double seconds_per_trial = 0.2;

// The median over the trials. Batches grow until reading the clock costs nothing beside them.
template <class Round>
double seconds_per_round(Round round) {
  std::array<double, trials + 1> results{};
  for (double& result : results) {
    const double start = monotonic_seconds();
    double elapsed = 0;
    size_t rounds = 0;
    for (size_t batch = 1; elapsed < seconds_per_trial; batch = 1 + rounds / 4) {
      for (size_t i = 0; i < batch; ++i) round();
      rounds += batch;
      elapsed = monotonic_seconds() - start;
    }
    result = elapsed / static_cast<double>(rounds);
  }
  // The first trial only warms up.
  std::sort(results.begin() + 1, results.end());
  return results[1 + trials / 2];
}

double seconds_one_way(Traffic& traffic) {
  traffic.stamp(client, 1, small_size);
  const double round_trip = seconds_per_round([&] {
    for (const Side from : {client, server}) {
      traffic.receive(other(from), traffic.slot(other(from), 0, small_size));
      traffic.send(from, traffic.slot(from, 0, small_size));
      traffic.await(other(from));
    }
  });
  traffic.await(server);
  traffic.verify(server, 1, small_size);
  return round_trip / 2;
}

double messages_per_second(Traffic& traffic, size_t count, size_t size) {
  traffic.stamp(client, count, size);
  const double seconds = seconds_per_round([&] { traffic.transfer(count, size); });
  traffic.verify(server, count, size);
  return static_cast<double>(count) / seconds;
}

}  // namespace

void time_traffic(Session& session, fi_ep_type type) {
  const bool connected = type == FI_EP_MSG;
  const std::string prefix = connected ? "msg-" : "";
  Traffic& traffic = session.traffic(
      {.type = type, .caps = connected ? FI_MSG : FI_TAGGED, .memory = large_window * mebibyte});
  traffic.set_settling(Traffic::spin);
  session.report(prefix + "latency", seconds_one_way(traffic) * 1e6);
  session.report(prefix + "rate", messages_per_second(traffic, window, small_size));
  session.report(prefix + "bandwidth", messages_per_second(traffic, large_window, mebibyte));
}

}  // namespace fabtests::bench
