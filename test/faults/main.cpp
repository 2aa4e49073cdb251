// SPDX-License-Identifier: BSD-2-Clause
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>

#include "test/faults/peer.hpp"
#include "test/faults/scenarios.hpp"

namespace faults {
namespace {

constexpr const char* usage =
    "usage: fault_tests [-j AT_ONCE] [-t PATIENCE] [-c COMMAND]... [-p PORT [-P]] PATTERN...\n"
    "  -t  seconds within which each step must end\n"
    "  -c  runs when every scenario is ready for it\n"
    "  -p  the port of the first scenario's peer on the other host; the next has the next\n"
    "  -P  be these scenarios' peers on the other host, until killed";

uint16_t remote_port = 0;

[[noreturn]] void be_peers(const Scenarios& scenarios, uint16_t first_port) {
  load_providers();
  std::deque<Child> peers;
  for (const Scenario& scenario : scenarios) {
    const fi_ep_type type = scenario.name.find("/msg/") != std::string::npos ? FI_EP_MSG : FI_EP_RDM;
    const auto port = static_cast<uint16_t>(first_port + peers.size());
    peers.emplace_back([=](const Channel&) { run_peer(type, port, [](const Address&) {}); });
  }
  for (;;) pause();
}

int run(int argc, char** argv) {
  size_t at_once = SIZE_MAX;
  std::vector<std::string> commands;
  uint16_t port = 0;
  bool is_other_host = false;
  for (int letter = 0; (letter = getopt(argc, argv, "j:t:c:p:P")) != -1;) {
    switch (letter) {
      case 'j': at_once = parse_number("-j", optarg, 1, 1000); break;
      case 't': set_patience(static_cast<double>(parse_number("-t", optarg, 1, 10000))); break;
      case 'c': commands.emplace_back(optarg); break;
      case 'p': port = static_cast<uint16_t>(parse_number("-p", optarg, 1, 65000)); break;
      case 'P': is_other_host = true; break;
      default: fail(usage);
    }
  }
  // 82 ms before a send that found no receive is tried again, or Soft-RoCE would do nothing else.
  setenv("FI_FORKVERBS_MIN_RNR_TIMER", "26", 0);
  Scenarios all;
  add_lost_peers(all);
  add_live_peers(all);
  add_bad_peers(all);
  add_bad_rxm_peers(all);
  Scenarios chosen = select(all, {argv + optind, argv + argc});
  if (is_other_host) be_peers(chosen, port);

  for (Scenario& scenario : chosen) {
    scenario.body = [own_port = port++, body = scenario.body](const Channel& runner) {
      remote_port = own_port;
      body(runner);
    };
  }
  // The built-in verbs provider opens librdmacm's devices as it loads, and bare verbs cannot use those in a
  // child.
  if (std::ranges::none_of(chosen, [](const Scenario& each) { return each.name.starts_with("bad/"); }))
    load_providers();
  return run_all(chosen, at_once, commands);
}

}  // namespace

Address remote_peer() {
  const char* host = std::getenv("FORKVERBS_TEST_PEER_ADDRESS");
  require(host != nullptr, "this scenario needs two hosts");
  return address_of(host, remote_port);
}

double peer_timeout() {
  const char* setting = std::getenv("FI_FORKVERBS_PEER_TIMEOUT");
  return setting != nullptr ? std::strtod(setting, nullptr) : 20;
}

}  // namespace faults

int main(int argc, char** argv) {
  return faults::guarded([&] { return faults::run(argc, argv); });
}
