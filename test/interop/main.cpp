// SPDX-License-Identifier: BSD-2-Clause
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "fabtests/common/process.hpp"
#include "test/interop/rank.hpp"

namespace interop {
namespace {

constexpr const char* usage =
    "Usage: stock_peers [-t SCENARIO]... RANK RANK [RANK]\n"
    "A RANK is stock, alias or forkverbs, and then any number of ,VARIABLE=VALUE for that process alone.\n";

Kind kind_in(const std::string& rank) {
  const std::string name = rank.substr(0, rank.find(','));
  if (name == "stock") return Kind::stock;
  if (name == "alias") return Kind::alias;
  require(name == "forkverbs", usage);
  return Kind::forkverbs;
}

// libfabric reads all of these at its first call.
void set_environment(const std::string& rank) {
  const Kind kind = kind_in(rank);
  const std::string plugins = from_environment("FORKVERBS_BUILD") + "/prov/forkverbs" +
                              (kind == Kind::alias ? "/as-verbs/.libs" : "/.libs");
  setenv("FI_PROVIDER_PATH", kind == Kind::stock ? "/nonexistent" : plugins.c_str(), 1);
  setenv("FORKVERBS_TEST_PROVIDER", kind == Kind::forkverbs ? "forkverbs" : "verbs;ofi_rxm", 1);
  // With the default, stock asks for a larger CQ than Soft-RoCE has.
  if (kind == Kind::stock) setenv("FI_UNIVERSE_SIZE", "4", 1);

  std::istringstream fields{rank};
  for (std::string field; std::getline(fields, field, ',');) {
    const size_t sign = field.find('=');
    if (sign != std::string::npos) setenv(field.substr(0, sign).c_str(), field.substr(sign + 1).c_str(), 1);
  }
}

// If a plugin fails to load, the built-in provider answers in silence. Only native RDM has keys of 8 bytes.
void check_provider(Kind kind) {
  const fabtests::Info info = fabtests::get_info(usual_options());
  require((info->domain_attr->mr_key_size == 8) == (kind != Kind::stock), "the wrong provider answered");
}

std::vector<Scenario> choose(const std::vector<std::string>& names) {
  std::vector<Scenario> chosen;
  for (const auto group : {transfer_scenarios(), connection_scenarios()}) {
    for (const Scenario& scenario : group) {
      if (names.empty() ? scenario.is_general : std::ranges::count(names, scenario.name) != 0)
        chosen.push_back(scenario);
    }
  }
  require(chosen.size() >= names.size(), "there is no such scenario");
  return chosen;
}

void play(Rank& rank, const std::vector<Scenario>& scenarios) {
  check_provider(rank.kind_of(rank.index()));
  for (const Scenario& scenario : scenarios) {
    const double start = fabtests::monotonic_seconds();
    try {
      scenario.run(rank);
      rank.barrier();
    } catch (const fabtests::Failure& failure) {
      fabtests::fail(std::string{scenario.name} + ": " + failure.what());
    }
    if (rank.index() == 0)
      std::printf("  %s (%.1f s)\n", scenario.name, fabtests::monotonic_seconds() - start);
    std::fflush(stdout);
  }
}

void run(const std::vector<std::string>& ranks, const std::vector<Scenario>& scenarios) {
  require(ranks.size() >= 2 && ranks.size() <= max_ranks, usage);
  std::vector<Kind> kinds;
  std::ranges::transform(ranks, std::back_inserter(kinds), kind_in);
  const fabtests::Mapping shared{sizeof(Board), MAP_SHARED};
  Board& board = *new (shared.data()) Board{};

  std::list<fabtests::Child> children;
  for (size_t index = 0; index < ranks.size(); ++index) {
    children.emplace_back([&](const fabtests::Channel&) {
      set_environment(ranks[index]);
      // Its endpoints stay open, since stock can crash when a peer closes first.
      play(*new Rank{board, index, kinds}, scenarios);  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
    });
  }
  // The first failure ends the run, and the others would only wait for that rank.
  for (size_t finished = 0; finished < ranks.size(); usleep(20'000)) {
    finished = 0;
    auto rank = ranks.begin();
    for (auto child = children.begin(); child != children.end(); ++child, ++rank) {
      if (!child->finished()) continue;
      child->join(rank->c_str());
      ++finished;
    }
  }
}

}  // namespace
}  // namespace interop

int main(int count, char** arguments) {
  try {
    std::vector<std::string> names;
    for (int letter = 0; (letter = getopt(count, arguments, "t:")) != -1; names.emplace_back(optarg))
      fabtests::require(letter == 't', interop::usage);
    interop::run({arguments + optind, arguments + count}, interop::choose(names));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    return 1;
  }
}
