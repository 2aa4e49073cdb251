// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/session.hpp"

namespace fabtests::bench {
namespace {

constexpr size_t crowd = 10'000;
constexpr size_t rounds = 32;
// A match that costs this many instructions is slow to count, and needs no averaging.
constexpr double linear_search = 50'000;
constexpr Setup deep{.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, .receive_depth = 16'384};

struct Mask {
  const char* name;
  Match bits;

  Match match(uint64_t tag) const { return {bits.tag | tag, bits.ignore, bits.directed}; }
};

constexpr Mask masks[] = {{"plain", {}}, {"ompi", open_mpi.match}, {"mpich", mpich.match}};

// Counts the receive and the reading of its completion. Its tag comes after all that wait, and changes each
// time, so that no one bucket of a hash decides the figure.
void measure_match(Session& session, const std::string& figure, const Mask& mask, bool unexpected) {
  Traffic& traffic = session.traffic(deep);
  uint64_t tag = crowd;
  const auto send = [&] {
    const Meter::Pause pause(session.meter());
    traffic.send(client, traffic.slot(client, 0, small_size));
    traffic.await(client);
    if (unexpected) traffic.visit(server);
  };
  const auto round = [&] {
    fabric_of(traffic).set_match(mask.match(++tag));
    traffic.stamp(client, 1, small_size);
    if (unexpected) send();
    traffic.receive(server, traffic.slot(server, 0, small_size));
    if (!unexpected) send();
    traffic.await(server);
    traffic.verify(server, 1, small_size);
  };
  round();
  session.meter().set_hurried(false);
  session.meter().start();
  round();
  session.measure(figure, 1, session.meter().stop("trial") < linear_search ? rounds : 1, round);
}

}  // namespace

void measure_posted_matches(Session& session) {
  for (const Mask& mask : masks) {
    const std::string figure = std::string("posted-") + mask.name;
    measure_match(session, figure + ".base", mask, false);
    Traffic& traffic = session.traffic(deep);
    FabricTransport& fabric = fabric_of(traffic);
    for (uint64_t tag = 1; tag < crowd; ++tag) {
      fabric.set_match(mask.match(tag));
      traffic.post(server, 0, [&] { return fabric.receive(server, traffic.slot(server, 1, small_size)); });
    }
    measure_match(session, figure, mask, false);
    session.close_traffic();
  }
}

// A message has no mask, so one crowd serves all three.
void measure_unexpected_matches(Session& session) {
  for (const Mask& mask : masks)
    measure_match(session, std::string("unexpected-") + mask.name + ".base", mask, true);
  Traffic& traffic = session.traffic(deep);
  session.meter().set_hurried(true);
  for (uint64_t tag = 1; tag < crowd; ++tag) {
    fabric_of(traffic).set_match(masks[tag % std::size(masks)].match(tag));
    traffic.send(client, traffic.slot(client, 0, small_size));
    if (tag % window != 0 && tag + 1 != crowd) continue;
    traffic.await(client);
    traffic.visit(server);
  }
  for (const Mask& mask : masks) measure_match(session, std::string("unexpected-") + mask.name, mask, true);
  session.close_traffic();
}

}  // namespace fabtests::bench
