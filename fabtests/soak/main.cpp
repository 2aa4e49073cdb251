// SPDX-License-Identifier: BSD-2-Clause
// Checked traffic, threads, forks and kills, for a given time.
#include <sys/prctl.h>
#include <unistd.h>

#include <cinttypes>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "fabtests/soak/footprint.hpp"
#include "fabtests/soak/lane.hpp"
#include "fabtests/soak/server.hpp"

namespace fabtests::soak {
namespace {

constexpr size_t kib = 1024;
// Pools reach their bounds late, and the registration cache holds what it last saw.
constexpr Footprint allowance{
    .heap = 1024 * kib, .resident = 4096 * kib, .pinned = 8192 * kib, .descriptors = 0, .mappings = 32};

struct Plan {
  Options options{.provider = "forkverbs"};
  long seed = 1;
  long seconds = 60;
  long forks_per_minute = 90;
  long least_forks = 1;
};

Plan parse(int argc, char** argv) {
  Plan plan;
  for (int letter = 0; (letter = getopt(argc, argv, "p:s:d:S:t:r:F:")) != -1;) {
    switch (letter) {
      case 'S': plan.seed = parse_number("-S", optarg, 0, LONG_MAX); break;
      case 't': plan.seconds = parse_number("-t", optarg, 1, 1'000'000); break;
      case 'r': plan.forks_per_minute = parse_number("-r", optarg, 1, 1'000'000); break;
      case 'F': plan.least_forks = parse_number("-F", optarg, 0, LONG_MAX); break;
      default:
        require(
            plan.options.parse(letter, optarg),
            "usage: soak [-p PROVIDER] [-s ADDRESS] [-d DOMAIN] [-S SEED] [-t SECONDS] [-r FORKS_PER_MINUTE] "
            "[-F LEAST_FORKS]");
    }
  }
  return plan;
}

class Soak {
 public:
  Soak(const Plan& plan, Ledger& ledger, Child& server)
      : plan_(plan),
        ledger_(ledger),
        server_(server),
        rdm_(open_domain(plan.options, FI_EP_RDM)),
        msg_(open_domain(plan.options, FI_EP_MSG)) {
    server.channel().await();
    for (size_t i = 0; i < lane_count; ++i)
      lanes_.emplace_back(ledger, i, type_of_lane(i) == FI_EP_RDM ? rdm_ : msg_);
  }

  // The first tenth fills the pools, and growth is counted from its end.
  void run() {
    constexpr int parts = 10;
    const auto first = run_part(1, parts);
    auto last = first;
    for (int part = 2; part <= parts; ++part) last = run_part(part, parts);
    last.first.require_within(first.first, allowance, "the client");
    last.second.require_within(first.second, allowance, "the server");
    require(ledger_.forks >= static_cast<uint64_t>(plan_.least_forks), "there were too few forks");
  }

 private:
  std::pair<Footprint, Footprint> run_part(int part, int parts) {
    const Deadline end(start_ + static_cast<double>(plan_.seconds * part) / parts - monotonic_seconds());
    const double forks_per_second = static_cast<double>(plan_.forks_per_minute) / 60 / lane_count;
    std::atomic<size_t> running = lane_count;
    std::vector<std::jthread> threads;
    for (Lane& lane : lanes_) {
      threads.emplace_back([&] {
        ledger_.guard("a client", [&] { lane.run(end, forks_per_second); });
        --running;
      });
    }
    do {
      usleep(100'000);
      stop_at_a_fault();
    } while (running != 0);
    threads.clear();
    stop_at_a_fault();
    return report();
  }

  // Does not wait for the other threads, which may be waiting for what has been lost.
  void stop_at_a_fault() {
    if (server_.finished()) ledger_.guard("the server", [&] { fail(server_.wait().describe()); });
    if (!ledger_.has_fault) return;
    std::printf("FAILED after %" PRIu64 " forks: %s\n", ledger_.forks.load(), ledger_.fault.data());
    std::fflush(stdout);
    _exit(1);
  }

  std::pair<Footprint, Footprint> report() const {
    for (Deadline deadline; ledger_.child_connections != 0;)
      deadline.pause("the server to close connections");
    server_.channel().notify();
    const auto server = server_.channel().receive<Footprint>();
    const Footprint client = Footprint::now();
    std::printf("%.0f s: %" PRIu64 " sent, %" PRIu64 " received (%" PRIu64 " MiB), %" PRIu64
                " failed, %" PRIu64 " forks, %" PRIu64 " killed\n  client: %s\n  server: %s\n",
                monotonic_seconds() - start_, ledger_.sent.load(), ledger_.received.load(),
                ledger_.bytes >> 20, ledger_.failed.load(), ledger_.forks.load(), ledger_.kills.load(),
                client.describe().c_str(), server.describe().c_str());
    std::fflush(stdout);
    return {client, server};
  }

  const Plan& plan_;
  Ledger& ledger_;
  Child& server_;
  Domain rdm_;
  Domain msg_;
  std::deque<Lane> lanes_;
  double start_ = monotonic_seconds();
};

void run(const Plan& plan) {
  set_patience(120);
  // A cache that is still filling would pass for growth.
  setenv("FI_MR_CACHE_MAX_COUNT", "8", 0);
  setenv("FI_MR_CACHE_MAX_SIZE", "4194304", 0);
  const Mapping shared(sizeof(Ledger), MAP_SHARED);
  Ledger& ledger = *new (shared.data()) Ledger{.seed = static_cast<uint64_t>(plan.seed)};
  Child server([&](const Channel& channel) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    serve(plan.options, ledger, channel);
  });
  std::printf("seed %ld, %ld s\n", plan.seed, plan.seconds);
  Soak(plan, ledger, server).run();
  std::puts("ok: nothing was lost without an error, repeated, reordered or wrong, and nothing grew");
}

}  // namespace
}  // namespace fabtests::soak

int main(int argc, char** argv) {
  try {
    fabtests::soak::run(fabtests::soak::parse(argc, argv));
    return 0;
  } catch (const std::exception& error) {
    std::printf("FAILED: %s\n", error.what());
    return 1;
  }
}
