// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/runner.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "fabtests/common/failure.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr double forks_per_time_limit = 10;

struct Assignment {
  char name[64] = {};
  Address server;
};

struct Verdict {
  Status status = Status::passed;
  char note[256] = {};
};

// The group of the case that is running, which a terminal's signals no longer reach.
volatile sig_atomic_t running_group = 0;

void end_case_and_die(int signal) {
  if (running_group != 0) kill(-running_group, SIGKILL);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void end_group(pid_t group) {
  kill(-group, SIGKILL);
  while (waitpid(-group, nullptr, 0) > 0) {
  }
  running_group = 0;
}

// Libraries that libfabric is linked with catch these, and turn a crash into a backtrace file and an exit
// status.
void restore_default_signals() {
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
}

}  // namespace

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto group :
       {new_object_cases(), inherited_endpoint_cases(), inherited_region_cases(), release_cases(),
        fork_kind_cases(), thread_cases(), memory_cases(), setup_cases()}) {
    cases.insert(cases.end(), group.begin(), group.end());
  }
  return cases;
}

Runner::Runner(Context context, double time_limit, std::vector<std::string> arguments)
    : context_(std::move(context)), time_limit_(time_limit), arguments_(std::move(arguments)) {
  restore_default_signals();
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, end_case_and_die);
  // Orphans come to us, so that one case's processes are all gone before the next begins.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

Result Runner::run(const Case& selected, const Address& server) const {
  const double start = monotonic_seconds();
  Child child([&](const Channel& channel) {
    setpgid(0, 0);
    // Standard output carries the report.
    dup2(STDERR_FILENO, STDOUT_FILENO);
    if (selected.environment != nullptr) restart(selected, channel);
    run_assigned_case(context_, channel);
  });
  running_group = child.pid();
  Assignment assignment{.server = server};
  std::snprintf(assignment.name, sizeof assignment.name, "%s", selected.name);
  child.channel().send(assignment);

  const double share =
      (selected.traits & lengthy) != 0 ? static_cast<double>(context_.forks) / forks_per_time_limit : 0;
  const Outcome outcome = child.wait(Deadline(time_limit_ * (1 + share)));
  end_group(child.pid());
  Result result{selected.name, Status::failed, outcome.describe(), monotonic_seconds() - start};
  if (!outcome.ok()) return result;
  try {
    const auto verdict = child.channel().receive<Verdict>(Deadline(0));
    result.status = verdict.status;
    result.note = verdict.note;
  } catch (const Failure&) {
    result.note = "exited before the end of the case";
  }
  return result;
}

void Runner::restart(const Case& selected, const Channel& channel) const {
  check_errno(fcntl(channel.fd(), F_SETFD, 0), "fcntl");
  check_errno(setenv(channel_variable, std::to_string(channel.fd()).c_str(), 1), "setenv");
  check_errno(putenv(const_cast<char*>(selected.environment)), "putenv");
  std::vector<char*> argv(arguments_.size() + 1);
  std::ranges::transform(arguments_, argv.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  execv("/proc/self/exe", argv.data());
  fail("exec", errno);
}

void run_assigned_case(Context context, const Channel& channel) {
  restore_default_signals();
  const auto assignment = channel.receive<Assignment>();
  context.server = assignment.server;
  const std::vector<Case> cases = all_cases();
  const auto selected =
      std::ranges::find_if(cases, [&](const Case& c) { return std::strcmp(c.name, assignment.name) == 0; });
  require(selected != cases.end(), "the runner named an unknown case");

  Verdict verdict;
  try {
    selected->run(context);
  } catch (const std::exception& error) {
    verdict.status = dynamic_cast<const Skip*>(&error) != nullptr ? Status::skipped : Status::failed;
    std::snprintf(verdict.note, sizeof verdict.note, "%s", error.what());
  }
  channel.send(verdict);
}

}  // namespace fabtests::fork_suite
