// SPDX-License-Identifier: BSD-2-Clause
#include <sys/utsname.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "fabtests/common/failure.hpp"
#include "fabtests/fork/command_line.hpp"
#include "fabtests/fork/peer.hpp"
#include "fabtests/fork/runner.hpp"

namespace fabtests::fork_suite {
namespace {

// One wait may take this share of a case's time, so that a case can still say what it was waiting for.
constexpr double waits_per_time_limit = 3;

const Greeting& start_server(Peer& peer, const Options& options) {
  const Greeting& greeting = peer.start();
  if (greeting.error[0] != '\0') {
    fail(std::string("the server did not start: ") + greeting.error +
         " (fi_info lists what -p, -e, -s and -d can name)");
  }
  require(greeting.type == options.type, "the server was started with another -e");
  return greeting;
}

std::string make_title(const Greeting& server) {
  utsname system{};
  check_errno(uname(&system), "uname");
  return std::string(server.provider) + ", " + type_name(server.type) + ", " + server.domain + ", Linux " +
         system.release;
}

FILE* open_junit(const std::string& path) {
  if (path.empty()) return nullptr;
  FILE* file = path == "-" ? stdout : std::fopen(path.c_str(), "we");
  if (file == nullptr) fail(path, errno);
  return file;
}

int run_suite(const CommandLine& line, std::vector<std::string> arguments) {
  const Options& options = line.context.options;
  FILE* junit = open_junit(line.junit);
  FILE* table = junit == stdout ? stderr : stdout;
  const Runner runner(line.context, static_cast<double>(line.time_limit), std::move(arguments));
  Peer peer = line.server_host.empty() ? Peer(options) : Peer(options, line.server_host, line.port);
  const std::string title = make_title(start_server(peer, options));
  std::fprintf(table, "Fork suite: %s\n", title.c_str());

  std::vector<Result> results;
  for (const Case& selected : line.cases) {
    const bool needs_server = (selected.traits & alone) == 0;
    if (!needs_server) peer.stop();
    results.push_back(runner.run(selected, needs_server ? start_server(peer, options).address : Address()));
    print_row(table, results.back());
    // A failed case may leave the server in any state.
    if (results.back().status == Status::failed) peer.stop();
  }
  print_totals(table, results);
  if (junit != nullptr) {
    print_junit(junit, title, results);
    check_errno(std::fclose(junit), "writing the JUnit report");
  }
  return count(results, Status::failed) == 0 ? 0 : 1;
}

int run(int argc, char** argv) {
  std::vector<std::string> arguments(argv, argv + argc);
  const CommandLine line = parse_command_line(argc, argv);
  set_patience(static_cast<double>(line.time_limit) / waits_per_time_limit);
  if (const char* fd = std::getenv(channel_variable)) {
    run_assigned_case(line.context,
                      Channel(static_cast<int>(parse_number(channel_variable, fd, 0, INT_MAX))));
    return 0;
  }
  switch (line.action) {
    case CommandLine::Action::run: return run_suite(line, std::move(arguments));
    case CommandLine::Action::serve: host_peer(line.context.options, line.port); break;
    case CommandLine::Action::help: print_help(); break;
    case CommandLine::Action::list:
      for (const Case& listed : line.cases) std::printf("%-28s %s\n", listed.name, listed.summary);
      break;
  }
  return 0;
}

}  // namespace
}  // namespace fabtests::fork_suite

int main(int argc, char** argv) {
  try {
    return fabtests::fork_suite::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fi_forkverbs_fork: %s\n", error.what());
    return 2;
  }
}
